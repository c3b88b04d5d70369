//! Everything offline. Data flows `read -> model -> align -> metrics -> verdict -> report`, driven by `pipeline`.

mod align;
pub mod cli;
mod collector;
mod error;
mod export;
mod metrics;
mod model;
mod pipeline;
mod read;
mod report;
mod share;
mod verdict;

use error::{Error, Result};
