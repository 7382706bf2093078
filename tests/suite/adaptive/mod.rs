//! Controllers and timetables.

mod controllers;
mod timetables;
