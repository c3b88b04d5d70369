//! Finding libtensortap.so, and naming it in `LD_PRELOAD`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::{Error, Result};

const LIBRARY: &str = "libtensortap";

/// Beside this binary, as cargo leaves it, in the Python package that came with it, or where `make install` puts it.
pub fn find_library() -> Result<PathBuf> {
    let binary = env::current_exe().map_err(Error::at(Path::new("/proc/self/exe")))?;
    let (beside, prefix) = (binary.with_file_name(""), binary.with_file_name(".."));
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&prefix.join(lib), "python"));
    let packages = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|folder| python.join(folder)));
    let packages = packages.chain([prefix.clone()]).map(|folder| folder.join("tensortap"));
    let folders = [beside].into_iter().chain(packages).chain([prefix.join("lib")]);
    let mut candidates = folders.flat_map(|folder| entries(&folder, LIBRARY)).filter(|path| {
        // The wheel puts Python's own suffix on the name.
        path.extension().is_some_and(|end| end == "so") && path.file_prefix().is_some_and(|start| start == LIBRARY)
    });
    candidates.find_map(|path| path.canonicalize().ok()).ok_or_else(|| {
        let binary = binary.display();
        Error::Usage(format!("{LIBRARY}.so was not found. `cargo install` leaves it out: use `make install` or the wheel, or put it beside {binary}"))
    })
}

fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start)).map(|entry| entry.path()).collect()
}

/// The variables that make the loader preload `library`, ahead of whatever it preloads already.
pub fn preloading(library: &Path) -> Result<Vec<(&'static str, OsString)>> {
    let ahead = |variable, first: &Path| {
        let mut list = OsString::from(first);
        list.extend(
            env::var_os(variable).filter(|rest| !rest.is_empty()).into_iter().flat_map(|rest| [":".into(), rest]),
        );
        (variable, list)
    };
    let path = library.to_string_lossy();
    match (library.parent(), library.file_name()) {
        _ if path.contains([':', ';']) => {
            Err(Error::malformed(library, "the loader cannot take a path with a colon or semicolon; install elsewhere"))
        }
        // LD_PRELOAD is split at spaces, and the search path is not.
        (Some(folder), Some(name)) if path.contains(' ') => {
            Ok(vec![ahead("LD_LIBRARY_PATH", folder), ahead("LD_PRELOAD", name.as_ref())])
        }
        _ => Ok(vec![ahead("LD_PRELOAD", library)]),
    }
}
