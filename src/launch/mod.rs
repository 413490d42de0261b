//! Making worlds.
#![forbid(unsafe_code)]

pub mod prepare;
pub mod step;
