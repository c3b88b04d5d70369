fn main() {
    // With a SONAME, a preloaded copy and one that Python asks for are the same runtime.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtensortap.so");
    // The writer thread and the fork and exit handlers would outlive a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
