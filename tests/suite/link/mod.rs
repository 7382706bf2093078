//! The simulated link.

mod closing;
mod datagrams;
mod listeners;
mod pairs;
mod protocols;
mod traces;
mod turmoil_network;
