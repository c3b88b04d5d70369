//! The files `layer/<pid>/<operation>.json` and `model/<pid>/<model>.json`.
//!
//! MindIE reports a model's nodes without their ids, right after it has set them up. So the ids are found among
//! the latest Setups. Counting the nodes instead goes wrong as soon as a stand-alone operation has taken an id.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tensortap_capture::write_file;

use crate::graph::{Model, ModelNode, Reported};

/// Several times the nodes of the deepest model.
const REMEMBERED: usize = 4096;

pub struct Topology {
    /// A ring of the ids of the latest top-level Setups, which a gate fills.
    setups: Box<[AtomicI64; REMEMBERED]>,
    setup_count: AtomicUsize,
    graphs: Mutex<HashMap<i64, Reported>>,
    models: Mutex<HashSet<Vec<u8>>>,
}

impl Topology {
    pub fn new() -> Self {
        let setups = Box::new([const { AtomicI64::new(-1) }; REMEMBERED]);
        Self { setups, setup_count: AtomicUsize::new(0), graphs: Mutex::default(), models: Mutex::default() }
    }

    /// Returns the id of the Setup before, or -1.
    #[inline]
    pub fn note_setup(&self, id: i64) -> i64 {
        let count = self.setup_count.fetch_add(1, Relaxed);
        self.setups[count % REMEMBERED].store(id, Relaxed);
        self.setups[count.wrapping_sub(1) % REMEMBERED].load(Relaxed)
    }

    pub fn add_graph(&self, json: &[u8], layers: Option<&Path>) -> io::Result<()> {
        let graph: Reported = serde_json::from_slice(json)?;
        let written = layers.map_or(Ok(()), |folder| write(folder, &graph.op_name, &graph.alone()));
        if let Some(id) = graph.op_name.rsplit('_').next().and_then(|id| id.parse().ok()) {
            let mut graphs = self.graphs.lock();
            if graphs.len() >= 2 * REMEMBERED {
                let recent: HashSet<_> = self.latest_setups().collect();
                graphs.retain(|id, _| recent.contains(id));
            }
            graphs.insert(id, graph);
        }
        written
    }

    pub fn is_new_model(&self, name: &[u8]) -> bool {
        !self.models.lock().contains(name)
    }

    pub fn add_model(&self, name: &str, json: &[u8], folder: &Path) -> io::Result<()> {
        self.models.lock().insert(name.into());
        let Model { nodes, mut rest } = serde_json::from_slice(json)?;
        let graphs = self.graphs.lock();
        let mut setups: Vec<_> = self.latest_setups().collect();
        // A first Setup may ask about its operation twice.
        setups.dedup();
        let mut earlier = &setups[..];
        let merge = |ModelNode { op_name, in_tensors, out_tensors }| {
            let is_its = |id| graphs.get(id).is_some_and(|graph| graph.op_type == op_name);
            let Some(found) = earlier.iter().position(is_its) else {
                tracing::warn!("ATB reported no graph for {op_name} in {name}, so that node has no id and no children");
                return json!({
                    "opName": op_name, "opType": op_name, "inTensors": in_tensors, "outTensors": out_tensors
                });
            };
            let graph = &graphs[&earlier[found]];
            earlier = &earlier[found + 1..];
            json!(graph.with_tensors(in_tensors, out_tensors))
        };
        let mut merged: Vec<_> = nodes.into_iter().rev().map(merge).collect();
        merged.reverse();
        rest.insert("nodes".into(), merged.into());
        write(folder, name, &rest)
    }

    /// The newest first.
    fn latest_setups(&self) -> impl Iterator<Item = i64> {
        (0..self.setup_count.load(Relaxed))
            .rev()
            .take(REMEMBERED)
            .map(|count| self.setups[count % REMEMBERED].load(Relaxed))
    }
}

fn write(folder: &Path, name: &str, document: &impl Serialize) -> io::Result<()> {
    let file = format!("{}.json", name.replace('/', "_"));
    write_file(&folder.join(std::process::id().to_string()).join(file), &serde_json::to_vec_pretty(document)?)
}
