use axum::http::request::Parts;
use tokio_shaper::http::{KeyBy, RateLimitLayer, Rule};
use tokio_shaper::{ClientKey, Keyed};

/// The extension that your authentication layer inserts.
#[derive(Clone)]
struct Account {
    id: u64,
    is_paid: bool,
}

fn build_plan_layer(free_accounts: Keyed<ClientKey>, paid_accounts: Keyed<ClientKey>) -> RateLimitLayer {
    let key_by = KeyBy::extension(|account: &Account| account.id.into());
    let is_paid = |request: &Parts| request.extensions.get().is_some_and(|account: &Account| account.is_paid);
    RateLimitLayer::new(Rule::keyed(free_accounts, key_by.clone()).when(move |request| !is_paid(request)))
        .rule(Rule::keyed(paid_accounts, key_by).when(is_paid))
        .quota_headers()
}
