//! The `--trace` argument of `proxy` and `quic`.

use std::fs::File;
use std::io::Read;

use tokio_shaper::link::Trace;

/// Reads the Mahimahi trace at `path`. It stops just past the maximum length, so that a huge file fails quickly.
pub(crate) fn read_trace(path: &str) -> Result<Trace, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(Trace::MAX_TEXT_LEN as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {path}: {error}"))?;
    Trace::from_mahimahi(&String::from_utf8_lossy(&bytes)).map_err(|error| error.to_string())
}
