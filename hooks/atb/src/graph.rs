//! Turning ATB's graphs, whose tensors are numbers, into msit's, whose tensors are names.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

/// An operation as ATB reports it. Its ids index its parent's inputs, then outputs, then internal tensors.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reported {
    pub op_name: String,
    pub op_type: String,
    #[serde(default)]
    param: Json,
    #[serde(default)]
    in_tensor_num: u16,
    #[serde(default)]
    out_tensor_num: u16,
    #[serde(default)]
    internal_tensor_num: u16,
    #[serde(default)]
    in_tensor_ids: Vec<usize>,
    #[serde(default)]
    out_tensor_ids: Vec<usize>,
    #[serde(default)]
    nodes: Vec<Reported>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Named<'a> {
    op_name: &'a str,
    op_type: &'a str,
    param: &'a Json,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    in_tensors: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    out_tensors: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    internal_tensors: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<Named<'a>>,
}

/// A model as MindIE reports it.
#[derive(Deserialize)]
pub struct Model {
    #[serde(default)]
    pub nodes: Vec<ModelNode>,
    #[serde(flatten)]
    pub rest: serde_json::Map<String, Json>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ModelNode {
    /// Without an id.
    pub op_name: String,
    #[serde(default)]
    pub in_tensors: Vec<String>,
    #[serde(default)]
    pub out_tensors: Vec<String>,
}

impl Reported {
    /// On its own, as in a layer's file.
    pub fn alone(&self) -> Named<'_> {
        self.with_tensors(self.own("input", self.in_tensor_num), self.own("output", self.out_tensor_num))
    }

    pub fn with_tensors(&self, in_tensors: Vec<String>, out_tensors: Vec<String>) -> Named<'_> {
        let internal_tensors = self.own("internal", self.internal_tensor_num);
        let all: Vec<_> = in_tensors.iter().chain(&out_tensors).chain(&internal_tensors).collect();
        let name =
            |&id: &usize| all.get(id).map_or_else(|| format!("{}_unknown_{id}", self.op_name), |&name| name.clone());
        let names = |ids: &[usize]| ids.iter().map(name).collect();
        let nodes =
            self.nodes.iter().map(|node| node.with_tensors(names(&node.in_tensor_ids), names(&node.out_tensor_ids)));
        let (nodes, Self { op_name, op_type, param, .. }) = (nodes.collect(), self);
        Named { op_name, op_type, param, in_tensors, out_tensors, internal_tensors, nodes }
    }

    fn own(&self, kind: &str, count: u16) -> Vec<String> {
        (0..count).map(|index| format!("{}_{kind}_{index}", self.op_name)).collect()
    }
}
