//! Replaces `remote.rs` in a build without the `redis` feature, in which every rule is local.

use std::time::Duration;

use super::rule_limiter::Charge;
use super::rules::{MergedDenial, Rules};
use crate::denied::Denied;
use crate::limiter::QuotaStatus;

pub(super) struct RemoteGrants(());

impl RemoteGrants {
    pub(super) async fn refund_if(self, _should_refund: impl Fn(usize) -> bool) {}
}

#[derive(Default)]
pub(super) struct RemoteWaiters(());

impl Rules {
    pub(super) fn assert_single_remote_group(&self) {}

    pub(super) async fn charge_remote(
        &self,
        _charges: &[Charge],
        _max_wait: Option<Duration>,
    ) -> Result<RemoteGrants, Denied> {
        Ok(RemoteGrants(()))
    }

    pub(super) fn join_remote_queues(
        &self,
        _charges: &[Charge],
        _waiters: &mut RemoteWaiters,
        _max_wait: Duration,
    ) -> Result<(), Denied> {
        Ok(())
    }

    pub(super) fn merge_cached_denials(&self, _charges: &[Charge], denied: Denied) -> MergedDenial {
        MergedDenial { denied, remote_quota: None }
    }

    pub(super) async fn fetch_remote_quota(&self, _charges: &[Charge]) -> Option<QuotaStatus> {
        None
    }
}
