//! The command line. Each command has a file with its flags and what it does.

mod advisor;
mod arguments;
mod compare;
mod completions;
mod config_check;
mod curves;
mod dump;
mod export;
mod key_data;
mod library;
mod llm;
mod msprobe;
mod next_step;
mod serve;
mod show;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::Result;
use crate::report::terminal::plain;

/// A numerical debugger for LLM training and inference.
#[derive(Parser)]
#[command(
    name = "tensortap",
    version,
    after_help = "Example:\n  tensortap dump -o dump/golden --seed 0 --step 0-2 -- python train.py\n  \
        tensortap dump -o dump/target --seed 0 --step 0-2 -- python train.py --bf16\n  \
        tensortap compare dump/target dump/golden\n\n\
        Exit status: 0 nothing found, 1 something found, 2 error, 3 too little data to say."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// msprobe's older commands begin with this
    #[arg(short = 'f', long = "framework", global = true, hide = true, value_parser = ["pytorch"])]
    _framework: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    Dump(dump::Flags),
    Compare(Box<compare::Flags>),
    Advisor(advisor::Flags),
    #[command(name = "overflow_check")]
    OverflowCheck(advisor::OverflowFlags),
    #[command(subcommand)]
    Llm(llm::Command),
    #[command(name = "config_check")]
    ConfigCheck(config_check::Flags),
    Curves(curves::Flags),
    Show(show::Flags),
    Export(export::Flags),
    Completions(completions::Flags),
    #[command(hide = true)]
    Serve(serve::Flags),
    #[command(hide = true, name = "key_data")]
    KeyData(key_data::Flags),
}

#[derive(Clone, Copy)]
enum Status {
    NothingFound = 0,
    Found = 1,
    Error = 2,
    Undetermined = 3,
}

pub fn main(words: impl Iterator<Item = OsString>) -> ExitCode {
    let words: Vec<_> = arguments::respelled(words).collect();
    let mut out = BufWriter::new(QuietPipe(io::stdout().lock()));
    let result = arguments::parse(&words).and_then(|cli| run(cli.command, &mut out));
    let flushed = out.flush();
    let status = result.and_then(|status| Ok(flushed.map(|()| status)?)).unwrap_or_else(|error| {
        let message = next_step::explained(&error);
        tell(&format!("error: {message}"));
        if words.iter().take_while(|word| *word != "--").any(|word| word == "--json") {
            _ = write_json(&mut out, &serde_json::json!({ "error": message }));
        }
        Status::Error
    });
    ExitCode::from(status as u8)
}

fn run(command: Command, out: &mut dyn Write) -> Result<Status> {
    match command {
        Command::Dump(flags) => dump::run(flags),
        Command::Compare(flags) => compare::run(*flags, out),
        Command::Advisor(flags) => advisor::run(flags, out),
        Command::OverflowCheck(flags) => advisor::run_overflow_check(flags, out),
        Command::Llm(command) => llm::run(command, out),
        Command::ConfigCheck(flags) => config_check::run(flags, out),
        Command::Curves(flags) => curves::run(flags, out),
        Command::Show(flags) => show::run(flags, out),
        Command::Export(flags) => export::run(flags, out),
        Command::Completions(flags) => completions::run(flags, out),
        Command::KeyData(flags) => key_data::run(flags, out),
        Command::Serve(flags) => serve::run(flags, out),
    }
}

/// One line on stderr, which may be closed.
fn tell(message: &str) {
    _ = writeln!(io::stderr(), "tensortap: {}", plain(message));
}

fn write_json(out: &mut dyn Write, value: &impl serde::Serialize) -> Result<()> {
    serde_json::to_writer(&mut *out, value).map_err(io::Error::from)?;
    Ok(writeln!(out)?)
}

/// A reader that has seen enough, as `head` has, is no error and does not change the exit status.
struct QuietPipe<W>(W);

impl<W: Write> Write for QuietPipe<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .write(bytes)
            .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(bytes.len()) } else { Err(error) })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
    }
}
