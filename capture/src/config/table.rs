//! A JSON object whose keys are taken one by one, so that each error names its key and what is left is unknown.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::ConfigError;

/// Several times the longest known key. Measuring the likeness of more would only cost the host memory.
const COMPARED_CHARACTERS: usize = 64;

pub struct Table {
    /// Empty at the top level.
    name: String,
    remaining: Map<String, Json>,
    known: Vec<&'static str>,
}

impl Table {
    pub fn new(keys: Map<String, Json>) -> Self {
        Self { name: String::new(), remaining: keys, known: Vec::new() }
    }

    /// `null` counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>, ConfigError> {
        self.known.push(key);
        self.parse(key)
    }

    pub fn section(&mut self, name: &str) -> Result<Self, ConfigError> {
        Ok(Self { name: name.into(), ..Self::new(self.parse(name)?.unwrap_or_default()) })
    }

    pub fn pass_over(&mut self, keys: impl IntoIterator<Item = &'static str>) {
        for key in keys {
            self.remaining.shift_remove(key);
            self.known.push(key);
        }
    }

    /// Templates leave such keys in with an empty value, which asks for nothing.
    pub fn refuse_key(&mut self, key: &'static str) -> Result<(), ConfigError> {
        match self.take::<Json>(key)? {
            Some(value) if value != "" && value.as_object().is_none_or(|keys| !keys.is_empty()) => {
                Err(self.error(key, "tensortap does not support it; remove it"))
            }
            _ => Ok(()),
        }
    }

    pub fn refuse_values(&self, key: &str, values: &[&str], instead: &str) -> Result<(), ConfigError> {
        match self.remaining.get(key).and_then(Json::as_str) {
            Some(value) if values.contains(&value) => {
                Err(self.error(key, format!("tensortap does not support \"{value}\"; {instead}")))
            }
            _ => Ok(()),
        }
    }

    pub fn error(&self, key: &str, problem: impl Display) -> ConfigError {
        ConfigError::Key { key: self.path_of(key), problem: problem.to_string() }
    }

    /// A key that is known in `other` was probably put at the wrong depth.
    pub fn warn_of_unknown_keys(&self, other: &Self) {
        for key in self.remaining.keys() {
            let start = key.chars().take(COMPARED_CHARACTERS).collect::<String>().to_lowercase();
            let candidates = [self, other].into_iter().flat_map(|table| table.known.iter().map(move |k| (table, *k)));
            let nearest = candidates.min_by_key(|(_, known)| strsim::damerau_levenshtein(&start, known));
            let nearest = nearest.map(|(table, known)| table.path_of(known)).unwrap_or_default();
            tracing::warn!(
                "unknown config key \"{}\" is ignored; the nearest known key is \"{nearest}\"",
                self.path_of(key)
            );
        }
    }

    fn parse<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ConfigError> {
        let value = self.remaining.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| self.error(key, error))
    }

    fn path_of(&self, key: &str) -> String {
        if self.name.is_empty() { key.into() } else { format!("{}.{key}", self.name) }
    }
}
