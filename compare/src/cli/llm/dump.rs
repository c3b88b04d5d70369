//! `tensortap llm dump`: runs a command with the ATB probe preloaded, and says what came of it.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::builder::BoolishValueParser;
use clap::{ValueEnum, value_parser};
use jiff::{ToSpan, Zoned};
use tensortap_atb::{Detail, Part, Request, Time};

use super::child;
use crate::cli::library::{find_library, preloading};
use crate::cli::next_step::cannot_run;
use crate::cli::{Status, tell};
use crate::{Error, Result};

pub const SPELLINGS: &[(&str, &str)] = &[
    ("-sd", "--only-save-desc"),
    ("-ids", "--save-operation-ids"),
    ("-er", "--execute-range"),
    ("-child", "--save-operation-child"),
    ("-time", "--save-time"),
    ("-opname", "--operation-name"),
    ("-tiling", "--save-tiling"),
    ("-stp", "--save-tensor-part"),
    ("-device", "--device-id"),
    ("-symlink", "--enable-symlink"),
    ("-config", "--config-path"),
    ("-seed", "--set-random-seed"),
];

const DETERMINISM: [(&str, &str); 4] = [
    ("LCCL_DETERMINISTIC", "1"),
    ("HCCL_DETERMINISTIC", "true"),
    ("ATB_MATMUL_SHUFFLE_K_ENABLE", "0"),
    ("ATB_LLM_LCOC_ENABLE", "0"),
];

const NEVER_CALLED: &str = "ATB never called the probe, so there is no dump. The usual reasons:
  - the command stopped before it ran a model, or runs one that does not use ATB (for PyTorch, use `tensortap dump`)
  - it replaces LD_PRELOAD or clears the environment, as sudo, ssh, docker and some start scripts do
  - it only sends requests to a server that was started earlier; put the server's own command in --exec
  - it leaves the model starting in the background, and the dump is still to come
  - it links ATB statically (libatb_static.a)";

/// Run an ATB or MindIE model with capture on
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tensortap llm dump --exec \"bash run_pa.sh /models/llama\" --type model tensor \
    -er 2,2 -o dump/float\n\nExit status: the command's own if it failed, else 0, or 3 if nothing was recorded.")]
pub struct Flags {
    /// The command. It is split into words as a shell would, but no shell runs it
    #[arg(long, value_name = "CMD")]
    exec: String,
    /// What to write. stats keeps each tensor's statistics in place of its data
    #[arg(long = "type", value_name = "TYPE", num_args = 1.., default_values = ["tensor", "model"])]
    types: Vec<Type>,
    /// The folder in which msit_dump_<timestamp> is made
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// (-er) The tokens, as pairs of first and last: 2,2 or 1,3,7,7. Or all
    #[arg(long, value_name = "RANGE", default_value = Request::DEFAULT_RANGE)]
    execute_range: String,
    /// (-ids) The operations, such as 2,3_1 [default: all]
    #[arg(long, value_name = "IDS")]
    save_operation_ids: Option<String>,
    /// (-child) Whether an id brings the operations inside it
    #[arg(long, value_name = "BOOL", default_value = "True", value_parser = BoolishValueParser::new())]
    save_operation_child: Option<bool>,
    /// (-opname) More operations, by how their type begins, such as linear,rmsnorm
    #[arg(long, value_name = "NAMES")]
    operation_name: Option<String>,
    /// (-time) 0 before an operation, 1 after it, 2 both, 3 inputs before and outputs after
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u8).range(0..=3))]
    save_time: u8,
    /// (-stp) 0 inputs, 1 outputs, 2 both
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(0..=2))]
    save_tensor_part: u8,
    /// (-sd) Only each tensor's type and shape
    #[arg(long)]
    only_save_desc: bool,
    /// (-tiling) Each kernel's tiling data too
    #[arg(long)]
    save_tiling: bool,
    /// (-device) The devices, such as 0,1 [default: all]
    #[arg(long, value_name = "IDS")]
    device_id: Option<String>,
    /// (-symlink) Changes nothing: equal tensors are always stored once
    #[arg(long = "enable-symlink")]
    _enable_symlink: bool,
    /// (-config) A file of msit's or msprobe's that replaces these flags, and may be edited while the command runs
    /// [default: $ATB_DUMP_CONFIG]
    #[arg(long, value_name = "FILE")]
    config_path: Option<PathBuf>,
    /// (-seed) Ask ATB and the collectives for deterministic results, and set PYTHONHASHSEED
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "2024")]
    set_random_seed: Option<u32>,
    /// What the library prints [default: $TENSORTAP_LOG, or info]
    #[arg(short, long, ignore_case = true, value_parser = ["debug", "info", "warning", "error", "fatal", "critical"])]
    log_level: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Type {
    Tensor,
    Stats,
    Model,
    Layer,
    #[value(hide = true)]
    Op,
    #[value(hide = true)]
    Kernel,
    #[value(hide = true)]
    CpuProfiling,
    #[value(hide = true)]
    Onnx,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    let mut request = flags.request()?;
    let mut command = flags.command()?;
    command.envs(preloading(&find_library()?)?);
    request.root = create_root(&flags.output).map_err(Error::at(&flags.output))?;
    let program = command.get_program().to_owned();
    let ended =
        serde_json::to_string(&request).map_err(|error| Error::malformed(&request.root, error)).and_then(|json| {
            command.env(Request::VARIABLE, json);
            child::run(command).map_err(|cause| cannot_run(&program, cause))
        });
    // Only an empty folder can be removed.
    let was_called = fs::remove_dir(&request.root).is_err();
    let code = ended?;
    let problem = if was_called { describe(&request, out)? } else { Some(NEVER_CALLED.into()) };
    problem.iter().for_each(|problem| _ = writeln!(io::stderr(), "tensortap: warning: {problem}"));
    if code != 0 {
        out.flush()?;
        tell(&format!("{} ended with status {code}", program.display()));
        std::process::exit(code);
    }
    Ok(if problem.is_some() { Status::Undetermined } else { Status::NothingFound })
}

impl Flags {
    fn request(&self) -> Result<Request> {
        let has = |wanted| self.types.contains(&wanted);
        if let Some(refused) = self.types.iter().filter_map(Type::to_possible_value).find(|name| name.is_hide_set()) {
            let name = refused.get_name();
            return Err(Error::Usage(format!(
                "--type {name} is not supported; the types are tensor, stats, model and layer"
            )));
        }
        let inherited = std::env::var_os("ATB_DUMP_CONFIG").filter(|file| !file.is_empty()).map(PathBuf::from);
        let file = self.config_path.clone().or(inherited);
        let request = Request {
            file: file.map(|file| std::path::absolute(&file).map_err(Error::at(&file))).transpose()?,
            layers: has(Type::Layer) || has(Type::Model),
            models: has(Type::Model),
            tiling: self.save_tiling,
            tensors: has(Type::Tensor) || has(Type::Stats),
            detail: match (self.only_save_desc, has(Type::Stats)) {
                (true, true) => {
                    return Err(Error::Usage(
                        "-sd reads no numbers, so it cannot go with --type stats; drop one".into(),
                    ));
                }
                (true, false) => Detail::Description,
                (false, true) => Detail::Statistics,
                (false, false) => Detail::Tensors,
            },
            time: [Time::Before, Time::After, Time::Both, Time::InputsBeforeOutputsAfter][usize::from(self.save_time)],
            part: [Part::Inputs, Part::Outputs, Part::Both][usize::from(self.save_tensor_part)],
            range: self.execute_range.clone(),
            ids: self.save_operation_ids.clone().unwrap_or_default(),
            names: self.operation_name.clone().unwrap_or_default(),
            devices: self.device_id.clone().unwrap_or_default(),
            children: self.save_operation_child != Some(false),
            ..Request::default()
        };
        request.selection().map_err(|error| Error::Usage(error.to_string()))?;
        Ok(request)
    }

    fn command(&self) -> Result<Command> {
        let wrong = |problem: &str| Error::Usage(format!("--exec {problem}"));
        let words = shlex::split(&self.exec).ok_or_else(|| wrong("has a quote that is not closed"))?;
        let is_for_a_shell =
            |word: &&String| ["|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"].contains(&word.as_str());
        if let Some(word) = words.iter().find(is_for_a_shell) {
            return Err(wrong(&format!("runs no shell, so {word} would not work; use --exec \"bash -c '...'\"")));
        }
        let (program, arguments) =
            words.split_first().ok_or_else(|| wrong("is empty; give the command that runs the model"))?;
        let mut command = Command::new(program);
        command.args(arguments);
        if let Some(seed) = self.set_random_seed {
            command.envs(DETERMINISM).env("PYTHONHASHSEED", seed.to_string());
        }
        if let Some(level) = self.log_level.as_deref().map(str::to_lowercase) {
            let level = match level.as_str() {
                "warning" => "warn",
                "fatal" | "critical" => "error",
                same => same,
            };
            command.env("TENSORTAP_LOG", level);
        }
        Ok(command)
    }
}

/// A name that is taken gives way to the next second's.
fn create_root(output: &Path) -> io::Result<PathBuf> {
    let output = std::path::absolute(output)?;
    DirBuilder::new().recursive(true).mode(0o750).create(&output)?;
    let mut time = Zoned::now();
    loop {
        let root = output.join(time.strftime("msit_dump_%Y%m%d_%H%M%S").to_string());
        match DirBuilder::new().mode(0o750).create(&root) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => time += 1.second(),
            created => return created.map(|()| root),
        }
    }
}

/// Says what the dump holds, and returns what it lacks.
fn describe(request: &Request, out: &mut dyn Write) -> Result<Option<String>> {
    let inside = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let processes: Vec<_> = inside(&request.root.join(Request::TENSORS)).collect();
    let tokens: usize = processes.iter().map(|process| inside(process).count()).sum();
    writeln!(out, "Dump: {} (processes: {}, token folders: {tokens})", request.root.display(), processes.len())?;
    let choice =
        request.file.as_ref().map_or("-er, -ids, -opname and -device".into(), |file| file.display().to_string());
    Ok((request.tensors && tokens == 0).then(|| {
        format!(
            "ATB ran, but no tensor was recorded. Check {choice}: tokens count from 0, and the ids are in the names \
             of the files in layer/. In graph launch mode, ATB does not call the probe when it replays a pass"
        )
    }))
}
