//! Nesting values again by their dotted slots, as Python's JSON, which unlike serde's has `NaN` and `Infinity`.

use std::fmt::{self, Display};

use indexmap::IndexMap;

/// A list has `null` where nothing was recorded. With more of those, its numbers are keys, and no positions.
const MAX_NULLS: usize = 256;
/// Deeper levels of a slot stay one key.
const MAX_NESTING: usize = 32;

pub enum Tree {
    /// JSON text.
    Leaf(String),
    /// A list if all its keys are positions.
    Nested(IndexMap<String, Tree>),
    Object(IndexMap<String, Tree>),
}

impl Tree {
    /// Of two leaves with one slot, the later stays.
    pub fn put(&mut self, slot: &str, leaf: Tree) {
        *slot.splitn(MAX_NESTING, '.').fold(self, Self::child) = leaf;
    }

    pub fn child(&mut self, key: &str) -> &mut Tree {
        if let Self::Leaf(_) = self {
            *self = Self::Nested(IndexMap::new());
        }
        let (Self::Nested(members) | Self::Object(members)) = self else { unreachable!("it was just replaced") };
        members.entry(key.into()).or_insert_with(|| Self::Nested(IndexMap::new()))
    }
}

pub fn position(key: &str) -> Option<usize> {
    key.parse().ok().filter(|&position: &usize| position.to_string() == key)
}

pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub fn float(number: f64) -> String {
    match number {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ => format!("{number:?}"),
    }
}

impl Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let members = match self {
            Self::Leaf(text) => return f.write_str(text),
            Self::Nested(members) | Self::Object(members) => members,
        };
        let positions: Option<Vec<_>> =
            members.keys().map(|key| position(key).filter(|&at| at < members.len() + MAX_NULLS)).collect();
        let Some(positions) = positions.filter(|_| matches!(self, Self::Nested(_))) else {
            let members: Vec<_> = members.iter().map(|(key, tree)| format!("{}: {tree}", quoted(key))).collect();
            return write!(f, "{{{}}}", members.join(", "));
        };
        let mut items = vec!["null".to_string(); positions.iter().max().map_or(0, |last| last + 1)];
        positions.into_iter().zip(members).for_each(|(position, (_, tree))| items[position] = tree.to_string());
        write!(f, "[{}]", items.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_make_lists_and_other_keys_make_objects() {
        let mut tree = Tree::Nested(IndexMap::new());
        for (slot, number) in [("2.loss", f64::NAN), ("0.1", f64::NEG_INFINITY), ("1.4000000000", 1.0)] {
            tree.put(slot, Tree::Leaf(float(number)));
        }
        assert_eq!(tree.to_string(), r#"[[null, -Infinity], {"4000000000": 1.0}, {"loss": NaN}]"#);
    }
}
