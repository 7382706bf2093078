use tokio::task::JoinSet;
use tokio_shaper::queue::{Builder, FairSender};
use tokio_shaper::{Keyed, Limiter, Share};

/// Each tenant may start 10 jobs per second, and run 2 at a time.
fn start_workers<J: Send + 'static, F: Future<Output = ()> + Send>(
    workers: &mut JoinSet<()>,
    process: impl Fn(String, J) -> F + Clone + Send + 'static,
) -> Result<FairSender<String, J>, Box<dyn std::error::Error>> {
    let tenants = Keyed::<String>::builder("10/s".parse()?).parent(Limiter::new("500/s".parse()?)).build()?;
    tenants.set_key_share("premium", Share::default().priority(1));

    let (sender, receiver) = Builder::new(10_000).capacity_a_key(100).fair_with_permits(tenants, 2);
    for (receiver, process) in vec![(receiver, process); 8] {
        workers.spawn(async move {
            while let Some((tenant, job, _permit)) = receiver.recv().await {
                process(tenant, job).await;
            }
        });
    }
    Ok(sender)
}
