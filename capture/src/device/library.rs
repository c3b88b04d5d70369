//! Finding functions in libraries that the host has loaded. Nothing is ever loaded here.

use std::ffi::CStr;

use libloading::os::unix::{Library, RTLD_LAZY};

pub const RUNTIME: &[&str] = &["libascendcl.so", "libacl_rt.so"];

/// Looks by the libraries' names, which also finds those that were loaded with `RTLD_LOCAL`, as torch_npu's are.
///
/// # Safety
/// `F` is a pointer, or the type of the function.
pub unsafe fn find<F: Copy>(libraries: &[&str], name: &CStr) -> Option<F> {
    libraries.iter().find_map(|&library| {
        // SAFETY: with RTLD_NOLOAD no initialiser runs. The type is the caller's promise.
        unsafe { find_in(Library::open(Some(library), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?, name) }
    })
}

/// The definition that a call would have reached if this library did not have one too.
///
/// # Safety
/// As for [`find`].
pub unsafe fn find_shadowed<F: Copy>(libraries: &[&str], name: &CStr) -> Option<F> {
    // SAFETY: `dlsym` takes RTLD_NEXT as a handle, and `find_in` never closes it.
    unsafe { find_in(Library::from_raw(libc::RTLD_NEXT), name).or_else(|| find(libraries, name)) }
}

/// The definition that `libraries` themselves reach: the program's, if it has one.
///
/// # Safety
/// As for [`find`].
pub unsafe fn find_bound<F: Copy>(libraries: &[&str], name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe { find_in(Library::this(), name).or_else(|| find(libraries, name)) }
}

/// Whether the dynamic linker binds `name` to some other definition than that of `libraries`, loaded or not.
pub fn is_interposed(libraries: &[&str], name: &CStr) -> bool {
    // SAFETY: both are read as plain pointers.
    unsafe { find_bound::<*const ()>(libraries, name) != find(libraries, name) }
}

/// The handle stays open, so that what was found stays loaded.
unsafe fn find_in<F: Copy>(library: Library, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    let found = unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol);
    library.into_raw();
    found
}
