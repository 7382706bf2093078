use axum::http::request::Parts;
use tokio_shaper::http::{Advice, PaceLayer};
use tokio_shaper::{Keyed, Limiter};

/// Returns the method and the path, without the IDs that share a limit and without a reaction's emoji.
fn extract_route(request: &Parts) -> String {
    let mut route = request.method.to_string();
    let mut previous_segment = "";
    for segment in request.uri.path().split('/').skip(1) {
        let has_own_limit = matches!(previous_segment, "channels" | "guilds" | "webhooks");
        let is_shared = previous_segment == "reactions" || (segment.parse::<u64>().is_ok() && !has_own_limit);
        route.extend(["/", if is_shared { "*" } else { segment }]);
        previous_segment = segment;
    }
    route
}

fn build_discord_layer() -> Result<PaceLayer, Box<dyn std::error::Error>> {
    let global = Limiter::new("50/s,sliding-log".parse()?);
    let routes = Keyed::builder("5/s,sliding-log".parse()?).parent(global.clone()).build()?;
    Ok(PaceLayer::per_key(routes, extract_route).dialect(move |status, headers| {
        let advice = Advice::read(status, headers);
        if headers.contains_key("x-ratelimit-global") {
            global.pause_for(advice.wait.unwrap_or_default());
        }
        advice
    }))
}
