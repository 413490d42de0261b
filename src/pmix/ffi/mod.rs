//! The part of libpmix's binary interface that brood uses, which is the same from version 4.1 on.
//!
//! It is declared here, and not generated, so that a build needs no libpmix and serves whichever
//! one a node has later. A test compares it with the real headers.
#![allow(non_camel_case_types)]

#[cfg(test)]
mod agreement;
mod constants;
mod types;

pub use constants::*;
pub use types::*;

pub type Status = pmix_status_t;
