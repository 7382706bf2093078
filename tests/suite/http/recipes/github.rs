use tokio_shaper::Keyed;
use tokio_shaper::http::PaceLayer;

fn build_github_layer() -> Result<PaceLayer, Box<dyn std::error::Error>> {
    let resources = Keyed::new("5000/h,sliding-log".parse()?);
    resources.set_key_policy(&"search", "30/min,sliding-log".parse()?)?;
    resources.set_key_policy(&"code_search", "10/min,sliding-log".parse()?)?;
    Ok(PaceLayer::per_key(resources, |request| match request.uri.path() {
        "/graphql" => "graphql",
        "/search/code" => "code_search",
        path if path.starts_with("/search/") => "search",
        _ => "core",
    }))
}
