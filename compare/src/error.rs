use std::io;
use std::path::{Path, PathBuf};

use tensortap_format::log::LogError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("{path}: {cause}")]
    Log { path: PathBuf, cause: LogError },
    /// A file that is not what its name or its kind says.
    #[error("{path}: {problem}")]
    Malformed { path: PathBuf, problem: String },
    #[error("{0}")]
    Usage(String),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
}

impl Error {
    /// For `map_err`.
    pub fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::File { path: path.into(), cause }
    }

    pub fn malformed(path: &Path, problem: impl ToString) -> Self {
        Self::Malformed { path: path.into(), problem: problem.to_string() }
    }
}
