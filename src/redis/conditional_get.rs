//! Polling a Redis string, at a cost to Redis that does not depend on its length while it is unchanged.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::client::{Failure, Script};
use super::error::{Error, ErrorKind};
use super::store::Store;

/// The number of bytes that one poll compares, which Redis hashes in under a millisecond.
const CHUNK_SIZE: usize = 128 * 1024;

/// Long enough for every instance to download a large string at the same time.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns nil if the key does not exist. Otherwise returns 1 if the range `ARGV[1..2]` has the length `ARGV[3]` and
/// the range `ARGV[4..5]` has the SHA-1 `ARGV[6]`, or else 0.
static COMPARE_SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if redis.call('EXISTS', KEYS[1]) == 0 then return false end
         if #redis.call('GETRANGE', KEYS[1], ARGV[1], ARGV[2]) ~= tonumber(ARGV[3]) then return 0 end
         return redis.sha1hex(redis.call('GETRANGE', KEYS[1], ARGV[4], ARGV[5])) == ARGV[6] and 1 or 0",
    )
});

/// Identifies the bytes that were last read. The default matches no string.
#[derive(Default)]
pub(crate) struct Fingerprint {
    length: usize,
    chunk_hashes: Vec<String>,
    next_chunk_index: usize,
}

impl Fingerprint {
    fn from_bytes(bytes: &[u8]) -> Self {
        let hash_chunk = |chunk: &[u8]| sha1_smol::Sha1::from(chunk).digest().to_string();
        let mut chunk_hashes = Vec::from_iter(bytes.chunks(CHUNK_SIZE).map(hash_chunk));
        if bytes.is_empty() {
            chunk_hashes.push(hash_chunk(bytes));
        }
        Self { length: bytes.len(), chunk_hashes, next_chunk_index: 0 }
    }

    /// Appends the arguments with which `COMPARE_SCRIPT` checks the length and the next chunk of the first `max_bytes`.
    fn append_arguments(&self, command: &mut redis::Cmd, max_bytes: usize) {
        let last_index = max_bytes - 1;
        // The ACL need not allow `STRLEN`, so check that the last byte exists and the one after it does not.
        command.arg(self.length.saturating_sub(1)).arg(self.length.min(last_index)).arg(self.length.min(1));
        let chunk_start = self.next_chunk_index * CHUNK_SIZE;
        command.arg(chunk_start).arg((chunk_start + CHUNK_SIZE - 1).min(last_index));
        command.arg(self.chunk_hashes.get(self.next_chunk_index).map_or("", String::as_str));
    }
}

impl Store {
    /// Compares the string at `key` with the length and one chunk of `fingerprint`, a different one on each call. If
    /// they differ, returns up to `max_bytes` of the string and updates `fingerprint`.
    pub(crate) async fn read_if_changed(
        &self,
        key: &str,
        fingerprint: &mut Fingerprint,
        max_bytes: usize,
    ) -> Result<Option<Vec<u8>>, Error> {
        let client = &self.shared.client;
        let append_arguments =
            |command: &mut redis::Cmd| fingerprint.append_arguments(command.arg(1).arg(key), max_bytes);
        let reply: Option<bool> = client
            .run_script(&COMPARE_SCRIPT, key.as_bytes(), append_arguments)
            .await
            .map_err(|failure| failure.error)?;
        let is_unchanged =
            reply.ok_or_else(|| Error::new(ErrorKind::KeyNotFound, "the key does not exist"))?;
        if is_unchanged {
            fingerprint.next_chunk_index =
                (fingerprint.next_chunk_index + 1) % fingerprint.chunk_hashes.len();
            return Ok(None);
        }
        let download = redis::cmd("GETRANGE").arg(key).arg(0).arg(max_bytes - 1).clone();
        let bytes: Vec<u8> = client
            .query_on_new_connection(&download, key.as_bytes(), DOWNLOAD_TIMEOUT)
            .await
            .map_err(|failure| failure.error)?;
        let hash_task = spawn_blocking(|| (Fingerprint::from_bytes(&bytes), bytes));
        let (new_fingerprint, bytes) = hash_task.await.map_err(|_| Failure::runtime_stopped().error)?;
        *fingerprint = new_fingerprint;
        Ok(Some(bytes))
    }
}
