//! The command line. Each command has a file with its flags and what it does.

mod advisor;
mod compare;
mod config_check;
mod curves;
mod dump;
mod export;
mod key_data;
mod library;
mod llm;
mod msprobe;
mod serve;
mod show;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::report::terminal::plain;
use crate::{Error, Result};

/// A numerical debugger for LLM training and inference.
#[derive(Parser)]
#[command(
    name = "tensortap",
    version,
    after_help = "Exit status: 0 nothing found, 1 something found, 2 error, 3 too little data to say."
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
    #[command(hide = true)]
    Serve(serve::Flags),
    #[command(hide = true, name = "compare_key_data")]
    KeyData(key_data::Flags),
}

#[derive(Clone, Copy)]
enum Status {
    NothingFound = 0,
    Found = 1,
    Error = 2,
    Undetermined = 3,
}

/// msprobe's flags of one dash and several letters, which clap cannot parse.
const SPELLINGS: &[(&str, &str)] = &[
    ("-tp", "--target_path"),
    ("-gp", "--golden_path"),
    ("-fm", "--fuzzy_match"),
    ("-dm", "--data_mapping"),
    ("-cm", "--cell_mapping"),
    ("-lm", "--layer_mapping"),
    ("-am", "--api_mapping"),
    ("-da", "--diff_analyze"),
    ("-tensor_log", "--is_print_compare_log"),
    ("-vc", "--verl-compare"),
    ("-vv", "--verl-verify"),
];

pub fn main(arguments: impl Iterator<Item = OsString>) -> ExitCode {
    let arguments: Vec<_> = respelled(arguments).collect();
    let wants_json = arguments.iter().take_while(|argument| *argument != "--").any(|argument| argument == "--json");
    let mut out = BufWriter::new(QuietPipe(io::stdout().lock()));
    let result = match Cli::parse_from(arguments).command {
        Command::Dump(flags) => dump::run(flags),
        Command::Compare(flags) => compare::run(*flags, &mut out),
        Command::Advisor(flags) => advisor::run(flags, &mut out),
        Command::OverflowCheck(flags) => advisor::run_overflow_check(flags, &mut out),
        Command::Llm(command) => llm::run(command, &mut out),
        Command::ConfigCheck(flags) => config_check::run(flags, &mut out),
        Command::Curves(flags) => curves::run(flags, &mut out),
        Command::Show(flags) => show::run(flags, &mut out),
        Command::Export(flags) => export::run(flags, &mut out),
        Command::KeyData(flags) => key_data::run(flags, &mut out),
        Command::Serve(flags) => serve::run(flags, &mut out),
    };
    let status = result.and_then(|status| Ok(out.flush().map(|()| status)?)).unwrap_or_else(|error: Error| {
        _ = writeln!(io::stderr(), "tensortap: error: {}", plain(&error.to_string()));
        if wants_json {
            _ = write_json(&mut out, &serde_json::json!({ "error": error.to_string() }));
        }
        Status::Error
    });
    ExitCode::from(status as u8)
}

fn respelled(arguments: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    let mut is_ours = true;
    arguments.map(move |argument| {
        is_ours &= argument != "--";
        let text = argument.to_str().filter(|_| is_ours).unwrap_or_default();
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        let long = SPELLINGS.iter().chain(llm::spellings()).find(|(short, _)| *short == flag);
        long.map(|(_, long)| format!("{long}{value}").into()).unwrap_or(argument)
    })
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
