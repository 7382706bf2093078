//! The HTTP layers, called directly in virtual time.

mod api_client;
mod bodies;
mod clients;
mod dialects;
mod headers;
mod keys;
mod limits;
mod readiness;
mod recipes;
mod responses;
mod secrets;
