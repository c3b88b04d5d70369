//! Everything offline. Data flows `read -> model -> align -> metrics -> verdict -> report`, driven by `pipeline`.

mod advisor;
mod align;
pub mod cli;
mod collector;
mod curves;
mod error;
mod export;
mod hyper;
mod joining;
mod logs;
mod metrics;
mod model;
mod pairing;
mod pipeline;
mod read;
mod report;
mod share;
mod verdict;

use error::{Error, Result};

/// Readers make millions of small allocations, on several threads.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
