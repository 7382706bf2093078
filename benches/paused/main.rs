//! Benchmarks that run with Tokio's clock paused. They print rows of the results table: see
//! docs/performance.md.

mod apis;
mod comparison;
mod connections;
mod datagrams;
mod links;

fn run_paused<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(future)
}

fn main() {
    links::run();
    datagrams::run();
    connections::run();
    apis::run();
}
