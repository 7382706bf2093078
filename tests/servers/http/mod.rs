//! The HTTP layers behind real servers and proxies.

mod nginx;
mod servers;
