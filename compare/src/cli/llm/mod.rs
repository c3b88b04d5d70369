//! `tensortap llm`, with the flags of `msit llm`.

mod child;
mod compare;
mod dump;

use std::io::Write;

use super::Status;
use crate::Result;

/// Capture and compare ATB and MindIE models, as `msit llm` does
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  tensortap llm dump --exec \"bash run_pa.sh /models/llama\" -er 2,2 -o float\n  \
    tensortap llm dump --exec \"bash run_pa.sh /models/llama-w8a8\" -er 2,2 -o w8a8\n  \
    tensortap llm compare -gp float -mp w8a8 -o report")]
pub enum Command {
    Dump(dump::Flags),
    Compare(compare::Flags),
}

pub fn spellings() -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    [dump::SPELLINGS, compare::SPELLINGS].into_iter().flatten()
}

pub fn run(command: Command, out: &mut dyn Write) -> Result<Status> {
    match command {
        Command::Dump(flags) => dump::run(flags, out),
        Command::Compare(flags) => compare::run(flags, out),
    }
}
