//! The keys that take one of a few words.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    #[default]
    Statistics,
    Tensor,
    Structure,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    L0,
    #[default]
    L1,
    /// CANN's operators.
    L2,
    #[serde(rename = "mix")]
    Mix,
    #[serde(rename = "debug")]
    Debug,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum RiskLevel {
    #[default]
    All,
    Focus,
    Core,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SummaryMode {
    #[default]
    Statistics,
    /// Also where a device would leave the hash out.
    Hash,
    Md5,
    Xor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DataMode {
    All,
    Forward,
    Backward,
    Input,
    Output,
}

/// How CANN's operators are reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CannRoute {
    #[default]
    Auto,
    Preload,
    Callback,
}

/// How PyTorch's tensors are read. Any but `Auto` treats the CPU as a device too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceRoute {
    #[default]
    Auto,
    Copy,
    Reduce,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Precision {
    Low,
    High,
}

/// How a choice is written in the file.
pub fn spelling(choice: impl Serialize) -> String {
    serde_json::json!(choice).as_str().unwrap_or_default().into()
}
