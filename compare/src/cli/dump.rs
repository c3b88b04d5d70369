//! `tensortap dump` becomes the command that it is given, so signals and the exit status are that command's own.

use std::ffi::OsString;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;
use tensortap_capture::config::{ConfigSource, Level};
use tensortap_format::layout::{OUTDATED_MARK, parse_step_folder};

use super::Status;
use super::library::{find_library, preloading};
use super::next_step::cannot_run;
use crate::report::file;
use crate::{Error, Result};

/// Python imports this at start-up, in the command and in every child that inherits its environment.
const SITE_CUSTOMIZE: &str = include_str!("../../../hooks/sitecustomize.py");

/// Run an unedited PyTorch program with capture on
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tensortap dump -o dump/npu --step 0-2 --seed 0 -- python train.py\n  \
    tensortap dump -o dump/gpu --level L0 -- torchrun --nproc-per-node 8 train.py")]
pub struct Flags {
    /// The folder for the dump [default: the config's dump_path, or ./dump_path]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// A config.json. The other flags replace its keys
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// L0 for modules, L1 or mix for operators too, L2 for CANN's operators [default: L1]
    #[arg(long, value_name = "L", value_hint = clap::ValueHint::Other)]
    level: Option<String>,
    /// statistics, tensor or structure [default: statistics]
    #[arg(long, value_name = "T", value_hint = clap::ValueHint::Other)]
    task: Option<String>,
    /// The steps to record, such as 0,5-7 [default: all]
    #[arg(long, value_name = "S", value_delimiter = ',')]
    step: Option<Vec<String>>,
    /// The ranks to record, such as 0,5-7 [default: all]
    #[arg(long, value_name = "R", value_delimiter = ',')]
    rank: Option<Vec<String>>,
    /// Call seed_all(N) as soon as the program has imported torch
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// Call seed_all with mode=True, which allows only deterministic algorithms
    #[arg(long)]
    deterministic: bool,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(flags: Flags) -> Result<Status> {
    let absolute =
        |path: Option<PathBuf>| path.map(|path| std::path::absolute(&path).map_err(Error::at(&path))).transpose();
    let as_json = |path: &PathBuf| serde_json::to_value(path).map_err(|error| Error::malformed(path, error));
    let given = [
        ("dump_path", flags.output.as_ref().map(as_json).transpose()?.unwrap_or_default()),
        ("level", json!(flags.level)),
        ("task", json!(flags.task)),
        ("step", json!(flags.step)),
        ("rank", json!(flags.rank)),
    ];
    let overrides =
        given.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value)).collect();
    let mut source = ConfigSource { file: absolute(flags.config)?, overrides };
    let config = source.load().map_err(|error| Error::Usage(error.to_string()))?;
    let preload = (config.level == Level::L2).then(|| preloading(&find_library()?)).transpose()?;
    let dump_path = config.dump_path;
    source.overrides.insert("dump_path".into(), as_json(&dump_path)?);

    // Inside the dump, since nothing is left to clean up after the command, and other nodes can reach it there.
    let shim = dump_path.join(".launch");
    let write_shim = || {
        std::fs::DirBuilder::new().recursive(true).mode(0o750).create(&shim)?;
        // If the command fails before it records, what is there must not pass for its work.
        let mut names = std::fs::read_dir(&dump_path)?.flatten().map(|entry| entry.file_name());
        if names.any(|name| name.to_str().and_then(parse_step_folder).is_some()) {
            file::replace(&dump_path.join(OUTDATED_MARK), &[""])?;
        }
        file::replace(&shim.join("sitecustomize.py"), &[SITE_CUSTOMIZE])
    };
    write_shim().map_err(Error::at(&dump_path))?;
    let inherited = std::env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
    let python_path =
        std::env::join_paths([shim.clone()].into_iter().chain(inherited.iter().flat_map(std::env::split_paths)))
            .map_err(|_| {
                Error::malformed(&dump_path, "a colon in this path cannot be passed to Python; choose another with -o")
            })?;

    let seed = flags.seed.or(flags.deterministic.then_some(1234));
    let launch = json!({
        "config": source.file.as_ref().map(as_json).transpose()?,
        "overrides": source.overrides,
        "seed": seed,
        "deterministic": flags.deterministic,
        "preloaded": preload.is_some(),
        "pid": std::process::id(),
    });
    let (program, arguments) = flags.command.split_first().expect("clap requires it");
    let mut command = Command::new(program);
    if let Some(preload) = preload {
        command.envs(preload).env_remove("TENSORTAP_CONFIG");
    }
    let cause = command
        .args(arguments)
        .env("PYTHONPATH", python_path)
        .env("TENSORTAP_LAUNCH", launch.to_string())
        .envs(seed.map(|seed| ("PYTHONHASHSEED", seed.to_string())))
        .exec();
    Err(cannot_run(program, cause))
}
