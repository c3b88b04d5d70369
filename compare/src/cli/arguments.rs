//! From the words of a command line to its flags, or to a message that shows how they should look.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser};

use super::{Cli, Status, llm, msprobe};
use crate::Result;

const ON_PATTERNS: &str = "If a pattern such as * matched several folders, give one of them, or the folder above.";

/// clap cannot parse the flags of one dash and several letters that msprobe and msit have.
pub fn respelled(words: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    let mut is_ours = true;
    words.map(move |word| {
        is_ours &= word != "--";
        let text = word.to_str().filter(|_| is_ours).unwrap_or_default();
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        let long = msprobe::SPELLINGS.iter().chain(llm::spellings()).find(|(short, _)| *short == flag);
        long.map(|(_, long)| format!("{long}{value}").into()).unwrap_or(word)
    })
}

/// Exits after printing help, the version, or what is wrong with the words.
pub fn parse(words: &[OsString]) -> Result<Cli> {
    let error = match Cli::try_parse_from(words) {
        Ok(cli) => return Ok(cli),
        Err(error) => error,
    };
    let blamed = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let surplus = match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => error.exit(),
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => error.exit(),
        ErrorKind::TooManyValues => blamed(ContextKind::InvalidValue),
        _ => blamed(ContextKind::InvalidArg),
    };
    msprobe::refuse_command(&blamed(ContextKind::InvalidSubcommand))?;
    _ = error.print();
    let follows_a_folder = |pair: &[OsString]| pair[1] == *surplus && pair.iter().all(|word| Path::new(word).is_dir());
    let on_patterns = words.windows(2).any(follows_a_folder).then(|| ON_PATTERNS.into());
    let has = |wanted: &str| words.iter().any(|word| word == wanted);
    let hint = match words.get(1).and_then(|command| command.to_str()) {
        Some("dump") if !has("--") => Some("Put -- before the program to run.".into()),
        Some("config_check") if has("-c") => Some("To compare two checkpoints, use: tensortap compare A B".into()),
        _ => None,
    };
    for paragraph in [on_patterns, hint, examples(words)].into_iter().flatten() {
        _ = writeln!(io::stderr(), "\n{paragraph}");
    }
    std::process::exit(Status::Error as i32)
}

/// Those of the innermost command that the words name.
fn examples(words: &[OsString]) -> Option<String> {
    let all = Cli::command();
    let named = words.iter().skip(1).fold(&all, |command, word| command.find_subcommand(word).unwrap_or(command));
    named.get_after_help()?.to_string().split("\n\n").next().map(String::from)
}
