//! What to do about the mistakes that any command can meet: wrong paths, and programs that do not start.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::tell;
use crate::Error;
use crate::read::Contents;

const MAX_DUMPS_NAMED: usize = 4;
/// A home folder must not be searched for long.
const MAX_FOLDERS_TRIED: usize = 32;
const MIN_LIKENESS: f64 = 0.6;

/// The system's errors say what happened and nothing more. All others bring their own next step.
pub fn explained(error: &Error) -> String {
    let next = match error {
        Error::File { path, cause } => for_path(path, cause.kind()),
        Error::Output(_) => Some("Send the standard output elsewhere".into()),
        _ => None,
    };
    next.map_or_else(|| error.to_string(), |next| format!("{error}. {next}"))
}

fn for_path(path: &Path, kind: ErrorKind) -> Option<String> {
    let file_in_the_way = || path.ancestors().find(|part| part.is_file());
    Some(match kind {
        ErrorKind::NotFound => match (near_miss(path), std::env::current_dir()) {
            (Some(near), _) => format!("Did you mean {}?", near.display()),
            (None, Ok(here)) if path.is_relative() => format!("Check the path, which starts from {}", here.display()),
            (None, _) => "Check the path".into(),
        },
        ErrorKind::AlreadyExists | ErrorKind::NotADirectory => {
            format!("{} is a file. Give a folder", file_in_the_way()?.display())
        }
        ErrorKind::IsADirectory => "Give the path of a file".into(),
        ErrorKind::PermissionDenied => "Run as its owner, or for an output choose another folder with -o".into(),
        ErrorKind::ReadOnlyFilesystem => "Choose another folder with -o".into(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "Free some space, or choose another disk with -o".into(),
        _ => return None,
    })
}

/// An existing path that differs from this one by a slip in its first missing part.
fn near_miss(path: &Path) -> Option<PathBuf> {
    let missing = path.ancestors().take_while(|part| !part.exists() && part.file_name().is_some()).last()?;
    let (folder, typed) = (missing.parent()?, missing.file_name()?.to_string_lossy());
    let rest = path.strip_prefix(missing).ok()?;
    let candidates = names_in(folder).into_iter().filter_map(|name| {
        let likeness = strsim::normalized_damerau_levenshtein(&typed, &name.to_string_lossy());
        let whole: PathBuf = folder.join(name).join(rest).components().collect();
        (likeness >= MIN_LIKENESS && whole.exists()).then_some((likeness, whole))
    });
    candidates.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, whole)| whole)
}

fn names_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
    let mut names: Vec<PathBuf> = entries.map(|entry| entry.file_name().into()).collect();
    names.sort();
    names
}

/// For a dump argument with nothing in it, which is most often the folder above the dumps.
pub fn tell_of_empty(path: &Path) {
    let folders = names_in(path).into_iter().map(|name| path.join(name)).filter(|inner| inner.is_dir());
    let is_dump = |inner: &PathBuf| Contents::open(inner).is_ok_and(|dump| !dump.pieces.is_empty());
    let dumps = folders.take(MAX_FOLDERS_TRIED).filter(is_dump).take(MAX_DUMPS_NAMED);
    let dumps: Vec<_> = dumps.map(|dump| dump.display().to_string()).collect();
    let next = match &dumps[..] {
        [] => "Give the folder that holds step0, step1 and so on. If this is it, check the capture's steps and ranks",
        _ => &format!("Give a dump inside it, such as {}", dumps.join(" or ")),
    };
    tell(&format!("{} is no dump. {next}", path.display()));
}

pub fn cannot_run(program: &OsStr, cause: io::Error) -> Error {
    let program = program.to_string_lossy();
    let next = match () {
        () if program.contains('=') => "To set a variable, begin the command with env".into(),
        () if program.contains(' ') && !Path::new(&*program).exists() => {
            "Give the program and its arguments as separate words, with no quotes around them all".into()
        }
        () if program.ends_with(".py") => format!("Try python {program}"),
        () if program.ends_with(".sh") => format!("Try bash {program}"),
        () => String::from("Check that it is executable and on PATH, or give its whole path"),
    };
    Error::Usage(format!("cannot run {program}: {cause}. {next}"))
}
