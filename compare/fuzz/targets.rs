//! How any bytes become an input of each parser, and which commands then read it. `main.rs` gives it libFuzzer's
//! bytes, and `tests/mutated_input.rs` proptest's. Both begin with the files in `seeds/<name>/`.

use std::ffi::OsString;
use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use tensortap_capture::config::ConfigSource;

pub struct Target {
    pub name: &'static str,
    /// Each takes the next part of the input.
    files: &'static [&'static str],
    /// Adds what a mutation could not keep valid, such as checksums.
    dress: fn(&[u8]) -> Vec<u8>,
    /// They run in turn until one refuses. `in` is the input's folder, `seed` the first seed's, and `dump` the sample.
    commands: &'static [&'static str],
}

/// Runs the command line, and says whether its status is any but that of an error.
pub type Cli = fn(&[OsString]) -> bool;

const BETWEEN_FILES: &[u8] = b"\n=====\n";
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/format_1");
/// The log that is the seed refers to it.
const SEGMENT: &str = "tensors-0-0.safetensors.zst";

const fn target(name: &'static str, files: &'static [&'static str], commands: &'static [&'static str]) -> Target {
    Target { name, files, dress: <[u8]>::to_vec, commands }
}

const ON_A_DUMP: &[&str] = &[
    "show @in",
    "compare @in @seed --no-rows",
    "advisor -i @in -o @out/advice",
    "export @in -o @out --format msprobe",
];
const ON_TENSORS: &[&str] = &["show @in/x", "compare @in/x @seed/x --no-rows", "export @in/x -o @out --format npy"];

pub static TARGETS: [Target; 12] = [
    Target { dress: with_checksums, ..target("log", &["records.ttlog"], ON_A_DUMP) },
    target("msprobe", &["dump.json", "construct.json", "stack.json", "dump_tensor_data/x.pt"], ON_A_DUMP),
    Target { dress: zipped, ..target("pickle", &["x"], ON_TENSORS) },
    target("tensors", &["x"], ON_TENSORS),
    target("checkpoint", &["model.safetensors.index.json", "1.safetensors"], &["show @in"]),
    target(
        "atb",
        &[
            "tensors/0_7/2/3_Decoder_layer/before/intensor0.bin",
            "tensors/0_7/2/3_Decoder_layer/after/outtensor0.bin",
            "tensors/0_7/2/statistic.csv",
            "layer/7/Decoder_layer_3.json",
            "model/7/M.json",
            "op_mapping_file.json",
        ],
        &[
            "show @in",
            "compare @in @seed --no-rows",
            "export @in -o @out --format atb",
            "llm compare -gp @dump/step0 -mp @in -mf @in -o @out",
        ],
    ),
    target("msit_torch", &["model_tree.json", "0/root.a/output.pth", "0/root.b.0/input_0.pth"], &["show @in"]),
    target(
        "verl_config",
        &["log"],
        &["config_check -vc @in/log @seed/log -o @out", "config_check -vv @in/log -o @out"],
    ),
    target("curves", &["log"], &["curves @in/log @seed/log -o @out"]),
    target("rules", &["rules", "log"], &["config_check -vv @in/rules @seed/log -o @out"]),
    target(
        "mappings",
        &["data", "cell", "layer", "layout"],
        &[
            "compare @dump/step0 @dump/step0 --no-rows -dm @in/data -cm @in/cell -lm @in/layer",
            "compare @dump/step0 @dump/step0 --no-rows --layout_mapping @in/layout",
        ],
    ),
    // The library reads it, and no command.
    target("config", &["config.json"], &[]),
];

impl Target {
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds").join(self.name);
        let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths.iter().map(|path| fs::read(path).unwrap()).collect()
    }

    /// Fills the empty folder in which `run` then works.
    pub fn prepare(&self, work: &Path) {
        for folder in ["in", "seed"].map(|name| work.join(name)) {
            self.lay_out(&self.seeds()[0], &folder);
            fs::copy(Path::new(SAMPLE).join("step0/rank0").join(SEGMENT), folder.join(SEGMENT)).unwrap();
        }
    }

    /// Whether the input was accepted.
    pub fn run(&self, input: &[u8], work: &Path, cli: Cli) -> bool {
        self.lay_out(input, &work.join("in"));
        if self.commands.is_empty() {
            return ConfigSource { file: Some(work.join("in").join(self.files[0])), ..Default::default() }
                .load()
                .is_ok();
        }
        let argument = |word: &str| match (word.strip_prefix("@dump/"), word.strip_prefix('@')) {
            (Some(part), _) => Path::new(SAMPLE).join(part),
            (_, Some(path)) => work.join(path),
            _ => PathBuf::from(word),
        };
        _ = fs::remove_dir_all(work.join("out"));
        self.commands.iter().all(|line| cli(&Vec::from_iter(line.split(' ').map(|word| argument(word).into()))))
    }

    fn lay_out(&self, mut input: &[u8], folder: &Path) {
        for path in self.files.iter().map(|name| folder.join(name)) {
            let end = memchr::memmem::find(input, BETWEEN_FILES).unwrap_or(input.len());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, (self.dress)(&input[..end])).unwrap();
            input = input.get(end + BETWEEN_FILES.len()..).unwrap_or_default();
        }
    }
}

/// A record log in which each entry passes its checksum.
fn with_checksums(log: &[u8]) -> Vec<u8> {
    let mut log = log.to_vec();
    let mut rest = log.get_mut(12..).unwrap_or_default();
    while let Some((head, after)) = rest.split_first_chunk_mut::<8>() {
        let length = u32::from_le_bytes(head[..4].try_into().unwrap());
        let Some((body, after)) = after.split_at_mut_checked(length as usize) else { break };
        head[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        rest = after;
    }
    log
}

/// An archive as torch's, around a pickle.
fn zipped(pickle: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let storage = Vec::from_iter(0..=u8::MAX);
    for (name, bytes) in [("x/data.pkl", pickle), ("x/data/0", &storage), ("x/data/1", &storage)] {
        zip.start_file(
            name,
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
        )
        .unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}
