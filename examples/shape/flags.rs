//! Parser for command-line flags whose value is a rate without options.

use tokio_shaper::{Policy, Rate};

/// Parses `text` as a `--bwlimit` value, such as 512k, or as any other rate. One token is one byte.
pub fn parse_rate(text: &str) -> anyhow::Result<Rate> {
    match Policy::from_bwlimit(text) {
        Ok(policy) => {
            let rate = policy.rate().filter(|&rate| policy == Policy::bandwidth(rate));
            rate.ok_or_else(|| anyhow::anyhow!("expected a rate with no options, such as 512k or 4MB/s"))
        }
        Err(error) => Ok(text.parse().or(Err(error))?),
    }
}
