//! msit's `op_mapping_file.json`: `{"AtbType_outtensor1": ["TorchType_output_0"]}`, where the outputs are optional.

use std::path::Path;

use indexmap::IndexMap;
use tensortap_capture::config::typed::read_json;
use tensortap_format::entry::Role;

use crate::model::{CallIx, Trace, ValueIx};
use crate::{Error, Result};

const FILE: &str = "op_mapping_file.json";

/// A part of a type's name, and which output is meant.
struct Pattern {
    class: String,
    output: String,
}

#[derive(Default)]
pub struct TypeMapping(Vec<[Pattern; 2]>);

impl TypeMapping {
    /// `path` is the file or its folder.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join(FILE) } else { path.into() };
        let entries: IndexMap<String, Vec<String>> = read_json(&path)
            .map_err(|cause| Error::malformed(&path, format!(r#"{cause}; expected {{"AtbType": ["TorchType"]}}"#)))?;
        let pattern = |text: &str, mark: &str| {
            let (class, output) = text.rsplit_once(mark).unwrap_or((text, "0"));
            Pattern { class: class.into(), output: output.into() }
        };
        let pairs = entries.iter().flat_map(|(atb, torch)| torch.iter().map(move |torch| (atb, torch)));
        Ok(Self(pairs.map(|(atb, torch)| [pattern(atb, "_outtensor"), pattern(torch, "_output_")]).collect()))
    }

    /// Among these calls of ATB and of PyTorch, those that an entry names equally often, with their outputs.
    pub fn pairs(&self, traces: [&Trace; 2], calls: &[Vec<CallIx>; 2]) -> Vec<([CallIx; 2], [Option<ValueIx>; 2])> {
        let mut found = Vec::new();
        for patterns in &self.0 {
            let [own, theirs] = [0, 1].map(|side| {
                let (trace, Pattern { class, output }) = (traces[side], &patterns[side]);
                let named = calls[side].iter().filter(|&&call| trace[call].class.contains(class));

                Vec::from_iter(named.map(|&call| (call, trace.value_at(call, Role::Output, output))))
            });
            let pairs = own.iter().zip(&theirs).filter(|_| own.len() == theirs.len());
            found.extend(pairs.map(|(a, b)| ([a.0, b.0], [a.1, b.1])));
        }
        found
    }
}
