use std::io::Write;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Status};
use crate::Result;

/// Print the script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tensortap completions bash > ~/.tensortap.bash\n  \
    echo 'source ~/.tensortap.bash' >> ~/.bashrc")]
pub struct Flags {
    shell: Shell,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    // The generator would offer hidden commands too, and panics if it cannot write.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("tensortap").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut command, "tensortap", &mut script);
    out.write_all(&script)?;
    Ok(Status::NothingFound)
}
