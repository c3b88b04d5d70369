//! msprobe's `config.json`, with a few keys of our own.

mod choices;
mod numbers;
mod table;
pub mod typed;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use choices::Precision;
pub use choices::{CannRoute, DataMode, DeviceRoute, Level, RiskLevel, SummaryMode, Task, spelling};
pub use numbers::NumberSet;
use table::Table;

const MIB: f64 = (1 << 20) as f64;
const MAX_PINNED_BYTES: u64 = 1 << 40;
/// msprobe's other tasks. Their sections may stay in a file, but they cannot be chosen.
const OTHER_TASKS: [&str; 7] =
    ["acc_check", "diff_check", "nan_check", "overflow_check", "run_ut", "grad_probe", "free_benchmark"];

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the config file {path}: {cause}")]
    Unreadable { path: PathBuf, cause: String },
    #[error("config key \"{key}\": {problem}")]
    Key { key: String, problem: String },
}

/// Cuts one axis of each tensor before it is summarised.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slice {
    #[serde(default)]
    pub dim: i64,
    #[serde(default)]
    pub begin: i64,
    pub end: Option<i64>,
    /// Cut only where the axis has this length.
    pub size: Option<u64>,
}

/// Where a config comes from.
#[derive(Clone, Debug, Default)]
pub struct ConfigSource {
    pub file: Option<PathBuf>,
    /// Top-level keys that replace the file's.
    pub overrides: Map<String, Json>,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub task: Task,
    pub level: Level,
    /// Absolute, so that the host may change its working directory.
    pub dump_path: PathBuf,
    pub ranks: NumberSet,
    pub steps: NumberSet,
    pub risk_level: RiskLevel,
    pub with_stacks: bool,
    /// If present, the file is read again whenever it changes.
    pub dump_enable: Option<bool>,
    pub enable_dataloader: bool,
    pub queue_bytes: usize,
    pub max_bytes: Option<u64>,
    pub compress_tensors: bool,
    pub cann_route: CannRoute,
    pub device_route: DeviceRoute,
    pub pinned_bytes: usize,
    pub device_timeout: Duration,
    pub scope: Option<[String; 2]>,
    pub list: Vec<String>,
    pub tensor_list: Vec<String>,
    pub data_mode: Vec<DataMode>,
    pub summary_mode: SummaryMode,
    pub slices: Vec<Slice>,
}

impl ConfigSource {
    pub fn load(&self) -> Result<Config, ConfigError> {
        let mut keys = self.file.as_deref().map(read_object).transpose()?.unwrap_or_default();
        if self.file.is_none() {
            keys.insert("dump_path".into(), "dump_path".into());
        }
        keys.extend(self.overrides.clone());
        if let Some(route) = std::env::var("TENSORTAP_DEVICE_ROUTE").ok().filter(|route| !route.is_empty()) {
            keys.entry("device_route").or_insert(route.into());
        }
        Config::from_table(Table::new(keys))
    }

    pub fn modified(&self) -> Option<(SystemTime, u64)> {
        let metadata = self.file.as_ref()?.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len()))
    }
}

pub fn read_object(path: &Path) -> Result<Map<String, Json>, ConfigError> {
    typed::read_json(path).map_err(|cause| ConfigError::Unreadable { path: path.into(), cause })
}

impl Config {
    fn from_table(mut top: Table) -> Result<Self, ConfigError> {
        top.refuse_values("task", &OTHER_TASKS, "the tasks are statistics, tensor and structure")?;
        top.refuse_key("load")?;
        let task: Task = top.take("task")?.unwrap_or_default();
        let mut section = top.section(&spelling(task))?;
        top.pass_over(["statistics", "tensor", "structure"].into_iter().chain(OTHER_TASKS));
        section.refuse_key("request_id")?;
        section.refuse_key("bench_path")?;
        section.pass_over(["diff_nums"]);
        // Checked, but they change nothing: writing is always deferred, sums are always wide,
        // and operators of every namespace are recorded.
        top.take::<bool>("async_dump")?;
        top.take::<Precision>("precision")?;
        top.take::<Vec<String>>("custom_op_namespaces")?;

        let dump_path: PathBuf = top.take("dump_path")?.ok_or_else(|| top.error("dump_path", "it is required"))?;
        let scope = names(&mut section, "scope")?;
        let data_mode: Vec<DataMode> = section.take("data_mode")?.unwrap_or_default();
        if data_mode.len() > 1 && data_mode.contains(&DataMode::All) {
            return Err(section.error("data_mode", "\"all\" must stand alone"));
        }
        let config = Self {
            task,
            level: top.take("level")?.unwrap_or_default(),
            dump_path: std::path::absolute(dump_path).map_err(|error| top.error("dump_path", error))?,
            ranks: top.take("rank")?.unwrap_or_default(),
            steps: top.take("step")?.unwrap_or_default(),
            risk_level: top.take("risk_level")?.unwrap_or_default(),
            with_stacks: top.take("extra_info")?.unwrap_or(true),
            dump_enable: top.take("dump_enable")?,
            enable_dataloader: top.take("enable_dataloader")?.unwrap_or(false),
            queue_bytes: mebibytes(&mut top, "queue_mib")?.unwrap_or(64 << 20) as usize,
            max_bytes: mebibytes(&mut top, "max_size_mib")?,
            compress_tensors: top.take("compress_tensors")?.unwrap_or(false),
            cann_route: top.take("cann_route")?.unwrap_or_default(),
            device_route: top.take("device_route")?.unwrap_or_default(),
            pinned_bytes: mebibytes(&mut top, "pinned_mib")?.unwrap_or(128 << 20).min(MAX_PINNED_BYTES) as usize,
            device_timeout: seconds(&mut top, "device_timeout_s")?.unwrap_or(Duration::from_secs(60)),
            scope: match <[String; 2]>::try_from(scope) {
                Ok(ends) => Some(ends),
                Err(names) if names.is_empty() => None,
                Err(_) => return Err(section.error("scope", "give two names, the first and the last, or none")),
            },
            list: names(&mut section, "list")?,
            tensor_list: names(&mut section, "tensor_list")?,
            data_mode,
            summary_mode: section.take("summary_mode")?.unwrap_or_default(),
            slices: section.take("slice")?.unwrap_or_default(),
        };
        let has_mode = |mode| config.data_mode.contains(&mode);
        if config.level == Level::L2 && has_mode(DataMode::Forward) != has_mode(DataMode::Backward) {
            return Err(section.error("data_mode", "level L2 cannot tell forward from backward; use input or output"));
        }
        top.warn_of_unknown_keys(&section);
        section.warn_of_unknown_keys(&top);
        Ok(config)
    }

    /// Whether some calls are left out by name.
    pub fn is_filtered(&self) -> bool {
        self.scope.is_some() || !self.list.is_empty()
    }
}

fn names(section: &mut Table, key: &'static str) -> Result<Vec<String>, ConfigError> {
    let names: Vec<String> = section.take(key)?.unwrap_or_default();
    if names.iter().any(|name| name.starts_with("name-regex(")) {
        return Err(section.error(key, "name-regex(...) is not supported; give parts of names"));
    }
    Ok(names.iter().map(|name| name.trim().to_owned()).collect())
}

fn mebibytes(table: &mut Table, key: &'static str) -> Result<Option<u64>, ConfigError> {
    Ok(positive(table, key)?.map(|size| (size * MIB) as u64))
}

fn seconds(table: &mut Table, key: &'static str) -> Result<Option<Duration>, ConfigError> {
    Ok(positive(table, key)?.map(|time| Duration::try_from_secs_f64(time).unwrap_or(Duration::MAX)))
}

fn positive(table: &mut Table, key: &'static str) -> Result<Option<f64>, ConfigError> {
    match table.take::<f64>(key)? {
        Some(size) if size <= 0.0 => Err(table.error(key, format!("it must be above 0, not {size}"))),
        size => Ok(size),
    }
}
