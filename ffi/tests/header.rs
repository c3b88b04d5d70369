use std::path::Path;

/// `make header` sets `UPDATE_HEADER` to write the file instead.
#[test]
fn the_header_is_what_cbindgen_makes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs")).generate().unwrap();
    let (path, mut generated) = (folder.join("../include/tensortap.h"), Vec::new());
    bindings.write(&mut generated);
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == generated, "include/tensortap.h is out of date: run `make header`");
}
