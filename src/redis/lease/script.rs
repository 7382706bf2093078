//! Encodes the arguments of renew.lua and parses its reply.

use std::sync::LazyLock;

use super::state::{LeaseFractions, RenewReply, RenewRequest};
use crate::redis::client::{Failure, Script, ScriptClient};
use crate::redis::key_names::KeyNames;

pub(super) static RENEW_SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("renew.lua")));

/// The value of both demands that tells the script to release the lease.
const RELEASE_DEMAND: f64 = -1.0;

/// Identifies one instance's entry in the ledger of one lease.
pub(super) struct LedgerEntry {
    legacy_share_list_key: Vec<u8>,
    pub(super) ledger_key: Vec<u8>,
    instance_id: String,
}

impl LedgerEntry {
    pub(super) fn new(key_names: &KeyNames, instance_id: String) -> Self {
        Self {
            legacy_share_list_key: key_names.legacy_share_list_key(),
            ledger_key: key_names.ledger_key(),
            instance_id,
        }
    }

    pub(super) async fn renew(
        &self,
        client: &ScriptClient,
        request: RenewRequest,
    ) -> Result<RenewReply, Failure> {
        self.run_script(client, &RENEW_SCRIPT, request, None).await
    }

    /// Sends `request` to `script`. Tests pass a released version of the script, or a `clock_override` that replaces
    /// the server's clock, in milliseconds since the Unix epoch.
    pub(super) async fn run_script(
        &self,
        client: &ScriptClient,
        script: &Script,
        request: RenewRequest,
        clock_override: Option<u64>,
    ) -> Result<RenewReply, Failure> {
        let RenewRequest { sequence, held, demand } = request;
        let fields = [
            sequence as f64,
            held.rate.into(),
            held.burst.into(),
            held.fallback.into(),
            demand.map_or(RELEASE_DEMAND, |demand| demand.rate.into()),
            demand.map_or(RELEASE_DEMAND, |demand| demand.burst.into()),
        ];
        let packed_request = fields.map(f64::to_le_bytes).concat();
        let append_arguments = |command: &mut redis::Cmd| {
            command.arg(2).arg(&self.legacy_share_list_key).arg(&self.ledger_key);
            command.arg(&self.instance_id).arg(&packed_request).arg(clock_override);
        };
        let (rate, burst, fallback, instance_count) =
            client.run_script(script, &self.ledger_key, append_arguments).await?;
        Ok(RenewReply { fractions: LeaseFractions { rate, burst, fallback }, instance_count })
    }
}
