//! Assembles what every `report.html` has around its data: the front end, Apache ECharts, and a policy that lets
//! nothing else run or load.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

const FRONT: &str = "src/report/html/front";
/// They are joined into one script, in this order.
const SCRIPTS: [&str; 11] =
    ["elements", "charts", "tree", "row", "errors", "heat", "compare", "magnitudes", "advisor", "curves", "start"];
/// Within the `charming` crate.
const ECHARTS: &str = "src/asset/echarts-5.5.1.min.js";

fn main() {
    println!("cargo::rerun-if-changed={FRONT}");
    let front = |name: &str| read(&Path::new(FRONT).join(name));
    let script = SCRIPTS.map(|name| front(&format!("{name}.js"))).concat();
    let (style, library) = (front("style.css"), read(&echarts()));
    let (style_hash, library_hash, script_hash) = (hash(&style), hash(&library), hash(&script));
    let policy = format!(
        "default-src 'none'; base-uri 'none'; form-action 'none'; style-src {style_hash}; \
         script-src {library_hash} {script_hash}"
    );
    let head = front("head.html").replace("POLICY", &policy);
    let before = format!("{head}<style>{style}</style>\n<script type=\"application/json\" id=\"data\">");
    let after = format!("</script>\n<script>{library}</script>\n<script type=\"module\">{script}</script>\n");
    for (name, text) in [("before.html", before), ("after.html", after)] {
        fs::write(Path::new(&variable("OUT_DIR")).join(name), text).expect("OUT_DIR is writable");
    }
}

/// `charming` is an optional dependency that no build turns on, so Cargo pins, fetches and checks it, and never
/// compiles it.
fn echarts() -> PathBuf {
    let metadata = Command::new(variable("CARGO"))
        .args(["metadata", "--format-version=1", "--features=charming", "--filter-platform", &variable("TARGET")])
        .stderr(Stdio::inherit())
        .output()
        .expect("cargo runs");
    let metadata = String::from_utf8_lossy(&metadata.stdout);
    let crates = metadata.split('"').filter_map(|text| text.strip_suffix("Cargo.toml"));
    let found = crates.map(|folder| Path::new(folder).join(ECHARTS)).find(|path| path.is_file());
    found.expect("the crate `charming`, which holds ECharts, is missing. Before an offline build, run `cargo fetch`")
}

/// A browser hashes the text with its line ends made plain.
fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display())).replace("\r\n", "\n")
}

fn hash(text: &str) -> String {
    format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(text)))
}

fn variable(name: &str) -> String {
    env::var(name).expect("Cargo sets it")
}
