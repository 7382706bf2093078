//! The rate-limiting algorithms: buckets, windows and calendar quotas.

mod buckets;
mod calendars;
mod estimates;
mod windows;
