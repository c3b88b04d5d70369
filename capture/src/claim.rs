//! A process's exclusive right to one rank's folders in a dump.
//!
//! The right is a POSIX lock: the kernel drops it when the process dies, however that happens, and a
//! forked child does not inherit it. Whatever is in the folders when the lock is won was therefore
//! written by a finished run, and is moved aside.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use tensortap_format::entry::{Rank, Step};
use tensortap_format::layout::{self, RankFolder};

use crate::device::PerProcess;
use crate::writer::private::{create_folder, file_options};

const LOCK_FOLDER: &str = ".locks";

/// POSIX locks do not exclude other sessions of the same process, and closing any descriptor of the
/// file would drop them. So this process never opens a lock file that it holds.
static HELD: PerProcess<Mutex<Vec<PathBuf>>> = PerProcess::new();

pub struct Claim {
    root: PathBuf,
    folder: RankFolder,
    place: Place,
}

enum Place {
    Steps { _lock: Lock },
    Own(PathBuf),
}

impl Claim {
    pub fn take(root: &Path, rank: Rank) -> io::Result<Self> {
        create_folder(&root.join(LOCK_FOLDER))?;
        let root = root.canonicalize()?;
        let mut folder = RankFolder::first(rank);
        let lock = loop {
            match Lock::try_take(&root, folder)? {
                Some(lock) => break lock,
                None => folder.claimant += 1,
            }
        };
        if folder.claimant > 1 {
            tracing::warn!(
                "another live process writes rank {rank} in {}, so this one writes {folder}; pass rank_id to tell them apart",
                root.display()
            );
        }
        let claim = Self { root, folder, place: Place::Steps { _lock: lock } };
        claim.move_earlier_run_aside()?;
        _ = fs::remove_file(claim.root.join(layout::OUTDATED_MARK));
        Ok(claim)
    }

    /// A folder with the pid in its name needs no lock. One may be left from before an `exec`, or by a container.
    pub fn take_own(root: &Path, relative: &Path, rank: Rank) -> io::Result<Self> {
        let path = root.join(relative);
        if path.exists() {
            let aside = first_aside(root, |aside| !aside.join(relative).exists()).join(relative);
            create_folder(aside.parent().expect("it is inside the root"))?;
            fs::rename(&path, &aside)?;
            tracing::warn!("an earlier run is in the way: it was moved to {}", aside.display());
        }
        create_folder(&path)?;
        Ok(Self { root: root.into(), folder: RankFolder::first(rank), place: Place::Own(path) })
    }

    pub fn rank(&self) -> Rank {
        self.folder.rank
    }

    pub fn step_folder(&self, step: Step) -> PathBuf {
        match &self.place {
            Place::Steps { .. } => self.root.join(self.relative(step)),
            Place::Own(folder) => folder.join(step.to_string()),
        }
    }

    pub fn create_step(&self, step: Step) -> io::Result<()> {
        let path = self.step_folder(step);
        if matches!(self.place, Place::Steps { .. }) && path.exists() {
            self.move_aside(&[self.relative(step)], &format!("step {step} is being recorded again"))?;
        }
        create_folder(&path)
    }

    fn relative(&self, step: Step) -> PathBuf {
        Path::new(&layout::step_folder(step)).join(self.folder.to_string())
    }

    fn move_earlier_run_aside(&self) -> io::Result<()> {
        let (mut finished, mut locks) = (vec![self.folder], Vec::new());
        // Later claimants of this rank may be alive still, or may have left folders that nobody else would clear.
        for claimant in self.folder.claimant + 1.. {
            let folder = RankFolder { claimant, ..self.folder };
            if !Lock::path(&self.root, folder).exists() {
                break;
            }
            if let Some(lock) = Lock::try_take(&self.root, folder)? {
                finished.push(folder);
                locks.push(lock);
            }
        }
        let mut earlier = Vec::new();
        for entry in fs::read_dir(&self.root)? {
            let name = entry?.file_name();
            if name.to_str().and_then(layout::parse_step_folder).is_some() {
                let folders = finished.iter().map(|folder| Path::new(&name).join(folder.to_string()));
                earlier.extend(folders.filter(|relative| self.root.join(relative).exists()));
            }
        }
        if earlier.is_empty() { Ok(()) } else { self.move_aside(&earlier, "an earlier run is in the way") }
    }

    fn move_aside(&self, relative_paths: &[PathBuf], why: &str) -> io::Result<()> {
        // Each rank takes the first number that it has not used, so the ranks of one run end up together.
        let holds_this_rank = |aside: &Path| {
            let steps = fs::read_dir(aside).into_iter().flatten().flatten();
            let ranks = steps.flat_map(|step| fs::read_dir(step.path()).into_iter().flatten().flatten());
            ranks
                .filter_map(|rank| RankFolder::parse(rank.file_name().to_str()?))
                .any(|found| found.rank == self.rank())
        };
        let aside = first_aside(&self.root, |aside| !holds_this_rank(aside));
        for relative in relative_paths {
            let step = relative.parent().expect("a rank folder is inside a step");
            create_folder(&aside.join(step))?;
            fs::rename(self.root.join(relative), aside.join(relative))?;
            // Fails, as it should, while other ranks are still inside.
            _ = fs::remove_dir(self.root.join(step));
        }
        tracing::warn!("{why}: its {} was moved to {}", self.folder, aside.display());
        Ok(())
    }
}

fn first_aside(root: &Path, is_free: impl Fn(&PathBuf) -> bool) -> PathBuf {
    (1..).map(|number| root.join(format!("earlier{number}"))).find(is_free).expect("the numbers do not end")
}

struct Lock {
    path: PathBuf,
    file: Option<File>,
}

impl Lock {
    fn path(root: &Path, folder: RankFolder) -> PathBuf {
        root.join(LOCK_FOLDER).join(folder.to_string())
    }

    fn try_take(root: &Path, folder: RankFolder) -> io::Result<Option<Self>> {
        let path = Self::path(root, folder);
        let mut held = HELD.get_or_default().lock();
        if held.contains(&path) && path.exists() {
            return Ok(None);
        }
        let file = file_options().create(true).open(&path)?;
        // Any other error means that this file system has no locks, and then nobody can be seen to be alive.
        if let Err(Errno::AGAIN | Errno::ACCESS) = fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            return Ok(None);
        }
        held.push(path.clone());
        Ok(Some(Self { path, file: Some(file) }))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let mut held = HELD.get_or_default().lock();
        self.file = None;
        if let Some(index) = held.iter().position(|path| *path == self.path) {
            held.swap_remove(index);
        }
    }
}
