//! The queues.

mod admission;
mod fair;
mod life_cycle;
mod load;
mod paced;
mod permits;
mod recipes;
mod runtimes;
