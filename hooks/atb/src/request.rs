//! What the user asked for, in msit's and msprobe's terms. `tensortap llm dump` passes it on in the environment.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tensortap_capture::config::{ConfigError, NumberSet};

use crate::config_file;
use crate::selection::{Family, Selection};

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("\"{text}\" is not {expected}")]
    List { text: String, expected: &'static str },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    /// Type and shape. ATB does not wait for the device then, so the bytes mean nothing.
    Description,
    Statistics,
    #[default]
    Tensors,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Time {
    Before,
    After,
    Both,
    #[default]
    InputsBeforeOutputsAfter,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Inputs,
    Outputs,
    #[default]
    Both,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    pub root: PathBuf,
    /// A config file whose keys replace these fields, and which may change while the program runs.
    pub file: Option<PathBuf>,
    pub layers: bool,
    pub models: bool,
    pub tiling: bool,
    pub tensors: bool,
    pub detail: Detail,
    pub time: Time,
    pub part: Part,
    pub range: String,
    pub ids: String,
    pub names: String,
    pub devices: String,
    pub children: bool,
    pub without_kernels: bool,
}

impl Request {
    pub const VARIABLE: &str = "TENSORTAP_LLM_DUMP";
    pub const DEFAULT_RANGE: &str = "0,0";
    /// The folder in the root that holds the tensors. The probe creates it at ATB's first call.
    pub const TENSORS: &str = "tensors";

    /// Reads the config file, if there is one, and parses the lists.
    pub fn selection(&self) -> Result<Selection, RequestError> {
        let own = self.file.as_deref().map_or_else(|| Ok(self.clone()), |file| config_file::apply(file, self))?;
        let id = |text: &str| text.split('_').map(|part| part.parse().ok()).collect();
        let devices = items(&own.devices).map(|device| Some(device.parse::<u32>().ok()?.into()));
        let devices = devices.collect::<Option<Vec<_>>>().and_then(|devices| NumberSet::try_from(devices).ok());
        let counts = match own.range.trim() {
            "none" => None,
            "all" => Some(NumberSet::default()),
            pairs => {
                Some(ranges(pairs).ok_or_else(|| wrong(pairs, "a range: give rising pairs such as 2,2 or 1,3,7,7"))?)
            }
        };
        Ok(Selection {
            counts: counts.filter(|_| own.tensors || own.tiling && self.file.is_none()),
            devices: devices.ok_or_else(|| wrong(&own.devices, "a list of devices such as 0,1"))?,
            ids: items(&own.ids)
                .map(id)
                .collect::<Option<_>>()
                .ok_or_else(|| wrong(&own.ids, "a list of operation ids such as 2,3_1"))?,
            names: items(&own.names).map(String::from).collect(),
            parts_of_paths: Vec::new(),
            family: match (own.children, &self.file) {
                (true, Some(_)) => Family::Descendants,
                (false, Some(_)) => Family::None,
                (children, None) => Family::Msit { descendants_of_ids: children },
            },
            kernels: !own.without_kernels,
            tensors: own.tensors,
            detail: own.detail,
            time: own.time,
            part: own.part,
        })
    }
}

fn wrong(text: &str, expected: &'static str) -> RequestError {
    RequestError::List { text: text.into(), expected }
}

/// A Chinese keyboard gives the second comma.
fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', '，']).map(str::trim).filter(|item| !item.is_empty())
}

fn ranges(pairs: &str) -> Option<NumberSet> {
    let ends = items(pairs).map(|end| end.parse().ok()).collect::<Option<Vec<u64>>>()?;
    let (pairs @ [_, ..], []) = ends.as_chunks() else { return None };
    pairs.iter().map(|[first, last]| format!("{first}-{last}").into()).collect::<Vec<_>>().try_into().ok()
}
