//! One process's probe. It comes into being at ATB's first call, so a process that only inherits the preload has none.

use std::os::unix::fs::DirBuilderExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;
use std::{fs, io};

use parking_lot::Mutex;
use tensortap_capture::device::PerProcess;
use tensortap_capture::write_file;

use crate::devices::Devices;
use crate::executions::Executions;
use crate::latest::Latest;
use crate::path::Folder;
use crate::request::Request;
use crate::selection::Selection;
use crate::settings::{Settings, Source};
use crate::tensor::HostTensor;
use crate::topology::Topology;

const MAX_WARNINGS: usize = 8;

static SOURCE: OnceLock<Option<Source>> = OnceLock::new();
static PROBE: PerProcess<OnceLock<Probe>> = PerProcess::new();

pub struct Probe {
    source: &'static Source,
    settings: Latest<Settings>,
    file_version: Mutex<Option<(SystemTime, u64)>>,
    has_pass_ended: AtomicBool,
    topology: Topology,
    devices: Devices,
    warnings: Mutex<Vec<String>>,
}

impl Probe {
    /// `None` if nobody asked for a capture. `prepare` runs once, before anything is logged.
    #[inline]
    pub fn current(prepare: fn()) -> Option<&'static Self> {
        Self::running().or_else(|| {
            let source = SOURCE.get_or_init(|| {
                prepare();
                let tell = |error| tracing::error!("{error}. The program goes on, and ATB is not recorded");
                Source::from_environment().map_err(tell).ok()?
            });
            source.as_ref().map(|source| PROBE.get_or_default().get_or_init(|| Self::new(source)))
        })
    }

    /// A forked child gets a probe of its own, since its parent's locks may be held.
    #[inline]
    pub fn running() -> Option<&'static Self> {
        PROBE.get()?.get()
    }

    #[cold]
    fn new(source: &'static Source) -> Self {
        let file_version = Mutex::new(source.watched.as_ref().and_then(|file| file.modified()));
        let settings = source.load().unwrap_or_else(|error| {
            tracing::error!("{error}. The program goes on, and nothing is recorded until the file is put right");
            source.nothing()
        });
        if source.is_from_launcher() {
            // By this folder, the launcher knows that ATB called.
            _ = fs::DirBuilder::new().mode(0o750).create(source.root().join(Request::TENSORS));
        }
        Self {
            source,
            settings: Latest::new(settings),
            file_version,
            has_pass_ended: AtomicBool::new(false),
            topology: Topology::new(),
            devices: Devices::new(source),
            warnings: Mutex::default(),
        }
    }

    #[inline]
    pub fn selection(&self) -> &Selection {
        &self.settings.get().selection
    }

    /// ATB asks this at every Setup of a top-level operation, and once for anything inside one.
    #[inline]
    pub fn may_want(&self, ids: &[i64], class: &[u8]) -> bool {
        if let [id] = *ids {
            // Ids rise within a pass. The file is looked at only between passes, so that each is recorded whole.
            let begins_a_pass = self.topology.note_setup(id) >= id;
            if self.source.watched.is_some() && (self.has_pass_ended.swap(false, Relaxed) || begins_a_pass) {
                self.reload();
            }
        }
        self.selection().may_want(ids, class)
    }

    pub fn save_tensor(&self, path: &[u8], tensor: &HostTensor) {
        let Some((folder, slot)) = Folder::of_tensor(path) else { return self.tell_of_strange_path(path) };
        self.record(folder, |executions, settings| executions.add_tensor(settings, folder, slot, tensor));
    }

    pub fn save_parameters(&self, path: &[u8], json: &str) {
        let Some((folder, _)) = Folder::of_file(path) else { return self.tell_of_strange_path(path) };
        self.record(folder, |executions, settings| executions.add_parameters(settings, folder, json));
    }

    pub fn wants_tiling(&self) -> bool {
        self.source.tiling.is_some()
    }

    pub fn save_tiling(&self, path: &[u8], bytes: &[u8]) {
        let Some((folder, _)) = Folder::of_file(path) else { return self.tell_of_strange_path(path) };
        if let Some(tiling) = self.source.tiling.as_ref().filter(|_| self.selection().wants_folder(folder)) {
            self.check("tiling data", write_file(&tiling.join(&*String::from_utf8_lossy(path)), bytes));
        }
    }

    pub fn wants_graphs(&self) -> bool {
        self.source.layers.is_some() || self.source.models.is_some()
    }

    pub fn save_graph(&self, json: &[u8]) {
        self.check("a layer's topology", self.topology.add_graph(json, self.source.layers.as_deref()));
    }

    /// MindIE asks this at the end of every pass.
    pub fn wants_model(&self, name: &[u8]) -> bool {
        self.has_pass_ended.store(true, Relaxed);
        self.source.models.is_some() && self.topology.is_new_model(name)
    }

    pub fn save_model(&self, name: &str, json: &[u8]) {
        if let Some(folder) = &self.source.models {
            self.check("a model's topology", self.topology.add_model(name, json, folder));
        }
    }

    /// Marks the current token of every device as incomplete.
    pub fn add_gap(&self, why: &str) {
        self.warn(why.into());
        self.devices.add_gap(why);
    }

    /// Waits for the files. Threads that go on executing are no longer recorded.
    pub fn finish(&self) {
        if self.devices.finish() == Some(0) && !self.source.is_from_launcher() {
            tracing::warn!("ATB ran, but nothing was recorded: the config is off, or selects none of the executions");
        }
    }

    #[cold]
    fn reload(&self) {
        let mut known = self.file_version.lock();
        let version = self.source.watched.as_ref().and_then(|file| file.modified());
        if std::mem::replace(&mut *known, version) != version {
            match self.source.load() {
                Ok(settings) => self.settings.replace(settings),
                Err(error) => tracing::warn!("{error}. The previous config stays in force"),
            }
        }
    }

    /// Before CANN 8.3, ATB has no gate that knows the folder, so the selection is applied again.
    fn record(&self, folder: Folder, add: impl FnOnce(&mut Executions, &Settings)) {
        let settings = self.settings.get();
        if settings.selection.wants_folder(folder) {
            self.devices.record(folder, settings, |executions| add(executions, settings));
        }
    }

    fn tell_of_strange_path(&self, path: &[u8]) {
        self.add_gap(&format!("{} was not recorded, as its path names no token", String::from_utf8_lossy(path)));
    }

    fn check(&self, what: &str, written: io::Result<()>) {
        if let Err(error) = written {
            self.warn(format!("{what} could not be written: {error}"));
        }
    }

    fn warn(&self, problem: String) {
        let mut warnings = self.warnings.lock();
        if warnings.len() < MAX_WARNINGS && !warnings.contains(&problem) {
            tracing::warn!("{problem}");
            warnings.push(problem);
        }
    }
}
