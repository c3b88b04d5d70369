//! The file that `ATB_DUMP_CONFIG` or `-config` names. msprobe's keys and msit's differ, and both are read.

use std::path::Path;

use serde_json::Value as Json;
use tensortap_capture::config::{ConfigError, read_object};

use crate::request::{Detail, Request};

/// `request`, with what the file says instead.
pub fn apply(file: &Path, request: &Request) -> Result<Request, ConfigError> {
    let mut request = request.clone();
    for (key, value) in read_object(file)? {
        let wrong = |expected| ConfigError::Key { key: key.clone(), problem: format!("{value} is not {expected}") };
        // msit writes every value as a string, and msprobe does not.
        let text = match &value {
            Json::Null => continue,
            Json::String(text) => text.trim().to_owned(),
            Json::Bool(_) | Json::Number(_) => value.to_string(),
            _ => return Err(wrong("a string, such as \"2,3\"")),
        };
        let switch = || text.to_lowercase().parse::<bool>().map_err(|_| wrong("true or false"));
        match key.as_str() {
            "ids" => request.ids = text,
            "op_name" => request.names = text,
            "device" => request.devices = text,
            _ if text.is_empty() => {}
            "exec_range" | "er" => request.range = text,
            "dump_enable" => request.tensors = switch()?,
            "save_child" | "child" => request.children = switch()?,
            "task" => {
                request.detail = match text.as_str() {
                    "tensor" | "all" => Detail::Tensors,
                    "statistics" => Detail::Statistics,
                    _ => return Err(wrong("tensor, statistics or all")),
                }
            }
            "filter_level" => {
                // Levels 0 and 1 are alike, since equal tensors are always stored once.
                request.without_kernels = match text.as_str() {
                    "0" | "1" => false,
                    "2" => true,
                    _ => return Err(wrong("0, 1 or 2")),
                }
            }
            _ => tracing::warn!(
                "unknown key \"{key}\" in {} is ignored; the keys are task, dump_enable, exec_range, ids, op_name, \
                 save_child, device and filter_level",
                file.display()
            ),
        }
    }
    Ok(request)
}
