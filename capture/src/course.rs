//! What a session's steps are: those of training, or the tokens of inference.

use std::path::PathBuf;

#[derive(Clone)]
pub enum Course {
    /// Each step is recorded once. A number that comes again moves the first recording aside.
    Training,
    /// Prefill and decode count on their own and share the folders, so a step that comes again is added to.
    Tokens(Tokens),
}

#[derive(Clone)]
pub struct Tokens {
    /// Below the dump's root, the folder that holds this process's `<token>/`. Without it, `step<N>/rank<R>/`.
    pub folder: Option<PathBuf>,
    /// Whether the hook leaves out some calls.
    pub filtered: bool,
}

impl Course {
    pub fn tokens(&self) -> Option<&Tokens> {
        match self {
            Self::Training => None,
            Self::Tokens(tokens) => Some(tokens),
        }
    }

    /// For how many changes of step a stored weight can still be linked to. Each costs about one open file.
    pub fn weight_memory(&self) -> u32 {
        match self {
            Self::Training => 1,
            // Other models, and stand-alone operations, run between two passes of one model.
            Self::Tokens(_) => 32,
        }
    }
}
