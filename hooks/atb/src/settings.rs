//! Where the settings come from: `tensortap llm dump`, msprobe's `ATB_DUMP_CONFIG`, or `TENSORTAP_CONFIG`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tensortap_capture::config::{Config, ConfigError, ConfigSource, DataMode, Level, NumberSet, RiskLevel, Task};

use crate::request::{Detail, Part, Request, RequestError};
use crate::selection::{Family, Selection};

/// What stays as it is while the program runs.
pub struct Source {
    origin: Origin,
    /// Of the process that read the environment.
    pub pid: u32,
    /// For the sessions. The settings replace its task.
    config: Config,
    /// In the root, the folder of `<device>_<pid>/<token>/`. Without it, the root has `step<N>/rank<R>/`.
    pub tensors: Option<&'static str>,
    pub layers: Option<PathBuf>,
    pub models: Option<PathBuf>,
    pub tiling: Option<PathBuf>,
    /// The file to read again whenever it changes.
    pub watched: Option<ConfigSource>,
}

enum Origin {
    Launcher(Request),
    Msprobe(Request),
    Tensortap(ConfigSource),
}

/// What a change of the config file replaces.
pub struct Settings {
    pub selection: Selection,
    pub config: Arc<Config>,
}

impl Source {
    /// `None` if nobody asked for a capture.
    pub fn from_environment() -> Result<Option<Self>, RequestError> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let path = |name| variable(name).map(|path| std::path::absolute(&path).unwrap_or(path.into()));
        let origin = if let Some(json) = variable(Request::VARIABLE) {
            let unreadable = |error| ConfigError::Key { key: Request::VARIABLE.into(), problem: format!("{error}") };
            Origin::Launcher(serde_json::from_slice(json.as_encoded_bytes()).map_err(unreadable)?)
        } else if let file @ Some(_) = path("ATB_DUMP_CONFIG") {
            let root = path("ATB_OUTPUT_DIR").unwrap_or_default().join("atb_dump_data");
            let range = Request::DEFAULT_RANGE.into();
            Origin::Msprobe(Request { root, file, range, layers: true, models: true, ..Request::default() })
        } else if let file @ Some(_) = path("TENSORTAP_CONFIG") {
            Origin::Tensortap(ConfigSource { file, ..ConfigSource::default() })
        } else {
            return Ok(None);
        };
        Ok(Some(Self::new(origin)?))
    }

    fn new(origin: Origin) -> Result<Self, ConfigError> {
        let pid = std::process::id();
        let (request, tensors, topology) = match &origin {
            Origin::Launcher(request) => (request, Request::TENSORS, ""),
            Origin::Msprobe(request) => (request, "data", "info"),
            Origin::Tensortap(source) => {
                let config = source.load()?;
                let folder = |name| is_about_operations(&config).then(|| config.dump_path.join(name));
                let (layers, models) = (folder("layer"), folder("model"));
                let watched = config.dump_enable.map(|_| source.clone());
                return Ok(Self { origin, pid, config, tensors: None, layers, models, tiling: None, watched });
            }
        };
        let overrides = [("dump_path".into(), request.root.to_string_lossy().into())].into_iter().collect();
        let config = ConfigSource { file: None, overrides }.load()?;
        let folder = |is_wanted: bool, name| is_wanted.then(|| config.dump_path.join(topology).join(name));
        Ok(Self {
            tensors: Some(tensors),
            layers: folder(request.layers, "layer"),
            models: folder(request.models, "model"),
            tiling: folder(request.tiling, "tiling"),
            watched: request.file.clone().map(|file| ConfigSource { file: Some(file), ..ConfigSource::default() }),
            config,
            origin,
            pid,
        })
    }

    pub fn root(&self) -> &Path {
        &self.config.dump_path
    }

    pub fn is_from_launcher(&self) -> bool {
        matches!(self.origin, Origin::Launcher(_))
    }

    pub fn load(&self) -> Result<Settings, RequestError> {
        match &self.origin {
            // With msprobe, people start the server first and write the file when they want a dump.
            Origin::Msprobe(Request { file: Some(file), .. }) if !file.exists() => {
                tracing::info!("{} is not there, so nothing is recorded until it is", file.display());
                Ok(self.nothing())
            }
            Origin::Launcher(request) | Origin::Msprobe(request) => {
                let selection = request.selection()?;
                let task = if selection.detail == Detail::Tensors { Task::Tensor } else { Task::Statistics };
                Ok(Settings::new(selection, Config { task, ..self.config.clone() }))
            }
            Origin::Tensortap(source) => {
                let config = source.load()?;
                Ok(Settings::new(selection_of(&config), config))
            }
        }
    }

    pub fn nothing(&self) -> Settings {
        Settings::new(Selection::default(), self.config.clone())
    }
}

impl Settings {
    /// The gates have decided on tokens, devices and kernels, so the session must not.
    fn new(selection: Selection, mut config: Config) -> Self {
        (config.steps, config.ranks, config.dump_enable) = (NumberSet::default(), NumberSet::default(), None);
        (config.level, config.risk_level) = (Level::Mix, RiskLevel::All);
        Self { selection, config: Arc::new(config) }
    }
}

/// Level L2 is CANN's operators, which would otherwise claim the same folders.
fn is_about_operations(config: &Config) -> bool {
    !matches!(config.level, Level::Debug | Level::L2)
}

/// As much of a config as the gates can apply. The session applies the rest, after ATB has made the copy.
fn selection_of(config: &Config) -> Selection {
    let is_on = config.dump_enable != Some(false) && is_about_operations(config);
    // A dot matches the joints of a record's name, which a path does not have.
    let is_about_paths = config.scope.is_none() && !config.list.iter().any(|part| part.contains('.'));
    Selection {
        counts: is_on.then(|| config.steps.clone()),
        devices: config.ranks.clone(),
        parts_of_paths: if is_about_paths { config.list.clone() } else { Vec::new() },
        family: Family::Descendants,
        kernels: config.level != Level::L0,
        tensors: true,
        detail: if config.task == Task::Structure { Detail::Description } else { Detail::Tensors },
        part: match [DataMode::Input, DataMode::Output].map(|side| config.data_mode.contains(&side)) {
            [true, false] => Part::Inputs,
            [false, true] => Part::Outputs,
            _ => Part::Both,
        },
        ..Selection::default()
    }
}
