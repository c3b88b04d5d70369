//! A session for each device that this process has recorded on.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tensortap_capture::{Session, Tokens};
use tensortap_format::entry::{Rank, Step};

use crate::executions::Executions;
use crate::path::Folder;
use crate::settings::{Settings, Source};

pub struct Devices {
    source: &'static Source,
    /// `None` once the process is exiting.
    all: Mutex<Option<Vec<Arc<Device>>>>,
}

struct Device {
    id: Option<u32>,
    session: Arc<Session>,
    executions: Mutex<Executions>,
}

impl Devices {
    pub fn new(source: &'static Source) -> Self {
        Self { source, all: Mutex::new(Some(Vec::new())) }
    }

    pub fn record(&self, folder: Folder, settings: &Settings, add: impl FnOnce(&mut Executions)) {
        if let Some(device) = self.find_or_open(folder, settings) {
            add(&mut device.executions.lock());
        }
    }

    pub fn add_gap(&self, why: &str) {
        self.all.lock().iter().flatten().for_each(|device| device.session.add_gap(why));
    }

    /// Returns how many there were. It gives up if `exit` came from a signal that interrupted this thread in here.
    pub fn finish(&self) -> Option<usize> {
        let all = self.all.try_lock_for(Duration::from_secs(10))?.take()?;
        all.iter().for_each(|device| device.session.finish_at_exit());
        Some(all.len())
    }

    fn find_or_open(&self, folder: Folder, settings: &Settings) -> Option<Arc<Device>> {
        let mut all = self.all.lock();
        let all = all.as_mut()?;
        if let Some(known) = all.iter().find(|device| device.id == folder.device) {
            return Some(known.clone());
        }
        // A path that was made before a fork has the parent's pid.
        let pid = if self.source.pid == std::process::id() { folder.pid } else { std::process::id().into() };
        let name = format!("{}_{pid}", folder.device.map_or(-1, i64::from));
        let tokens = Tokens {
            folder: self.source.tensors.map(|tensors| Path::new(tensors).join(name)),
            filtered: settings.selection.is_filtered(),
        };
        let session = Arc::new(Session::for_tokens(settings.config.clone(), tokens));
        session.set_rank(Rank(folder.device.unwrap_or(0)), 0);
        session.go_to(Step(folder.token));
        session.start();
        let executions = Mutex::new(Executions::new(session.clone(), settings));
        all.push(Arc::new(Device { id: folder.device, session, executions }));
        all.last().cloned()
    }
}
