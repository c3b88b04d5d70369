//! What ATB's names for folders, files and operations say.

use tensortap_format::entry::Role;

use crate::model::Value;

/// An operation's id and those of the operations around it, from the outermost in.
pub type Ids = Vec<u64>;

/// One of an operation's tensors at one of the two moments. These sort in the order of time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub is_after: bool,
    pub is_output: bool,
    pub index: u32,
}

impl Slot {
    /// An input before the operation ran, or an output after it.
    pub fn usual(is_output: bool, index: u32) -> Self {
        Self { is_after: is_output, is_output, index }
    }

    /// From `intensor1.bin` or `intensor1_weight.bin`.
    pub fn of_file(name: &str) -> Option<Self> {
        let (direction, rest) = name.strip_suffix(".bin")?.split_once("tensor")?;
        let is_output = ["in", "out"].iter().position(|known| *known == direction)? == 1;
        Some(Self::usual(is_output, rest.split('_').next()?.parse().ok()?))
    }

    /// Whatever role the topology gave the value.
    pub fn of(value: &Value) -> Option<Self> {
        match value.slot.split_once('.') {
            Some(("before", index)) => Some(Self { is_after: false, is_output: true, index: index.parse().ok()? }),
            Some(("after", index)) => Some(Self { is_after: true, is_output: false, index: index.parse().ok()? }),
            // A cache that is an output, and has become a buffer.
            Some(("written", index)) => Some(Self::usual(true, index.parse().ok()?)),
            _ => Some(Self::usual(value.role == Role::Output, value.slot.parse().ok()?)),
        }
    }

    pub fn is_usual(self) -> bool {
        self.is_after == self.is_output
    }

    pub fn folder(self) -> &'static str {
        if self.is_after { "after" } else { "before" }
    }

    pub fn direction(self) -> &'static str {
        if self.is_output { "output" } else { "input" }
    }

    pub fn stem(self) -> String {
        format!("{}tensor{}", if self.is_output { "out" } else { "in" }, self.index)
    }

    /// As a trace holds it.
    pub fn name(self) -> String {
        if self.is_usual() { self.index.to_string() } else { format!("{}.{}", self.folder(), self.index) }
    }
}

/// The id and the type in a folder's name such as `40_Decoder_layer`.
pub fn split_operation(name: &str) -> Option<(u64, &str)> {
    let (id, class) = name.split_once('_')?;
    // `0_4242` is a process.
    Some((id.parse().ok()?, class)).filter(|_| class.contains(|c: char| !c.is_ascii_digit()))
}

/// Of the last operation in a path.
pub fn id_of(path: &str) -> Option<u64> {
    Some(split_operation(path.rsplit('/').next()?)?.0)
}

/// Whether an operation's type holds one of these lower-case words.
pub fn mentions(class: &str, words: &[&str]) -> bool {
    let class = class.to_ascii_lowercase();
    words.iter().any(|word| class.contains(word))
}

pub fn is_linear(class: &str) -> bool {
    mentions(class, &["linear", "matmul"])
}

pub fn is_norm(class: &str) -> bool {
    mentions(class, &["norm"])
}

pub fn is_layer(class: &str) -> bool {
    mentions(class, &["layer", "block"]) && !is_norm(class)
}

/// Of tokens, and not of positions.
pub fn is_embedding(class: &str) -> bool {
    mentions(class, &["embedding"]) && !mentions(class, &["position", "rotary"])
}

/// Whether an operation's type alone shows that it computes in integers.
pub fn is_quantised(class: &str) -> bool {
    mentions(class, &["quant", "w8a", "w4a"]) && !mentions(class, &["noquant"])
}

/// Whether an operation only brings a tensor into another memory format.
pub fn is_conversion(class: &str) -> bool {
    class.starts_with("Transdata")
}
