//! Replacing the four statistics of each tensor that has a file with the file's own numbers.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use rayon::prelude::*;

use super::entries::Entry;
use crate::model::{Datum, Numbers, Trace};
use crate::read::files::{self, Item, TensorFile};
use crate::{Error, Result};

/// A tensor whose file cannot be read keeps its statistics.
pub fn load(folder: &Path, entries: &mut [Entry], trace: &mut Trace) {
    let leaves = entries.iter_mut().flat_map(|entry| &mut entry.leaves);
    let with_files = leaves.filter_map(|leaf| match &mut leaf.datum {
        Datum::Tensor(tensor) => Some((leaf.file.as_deref()?, &mut tensor.numbers)),
        _ => None,
    });
    let with_files: Vec<_> = with_files.collect();
    let loaded: Vec<_> = with_files.par_iter().map(|(name, described)| read(folder, name, described)).collect();

    let (mut distinct, mut failures) = (HashMap::default(), Vec::new());
    for ((_, numbers), loaded) in with_files.into_iter().zip(loaded) {
        match loaded {
            // msprobe writes a tensor again for each call that touches it. One of the files will do.
            Ok(loaded) => {
                let content = &loaded.content;
                let key = (content.dtype, content.shape.clone(), content.summary.hash, content.summary.norm.to_bits());
                *numbers = distinct.entry(key).or_insert(loaded).clone();
            }
            Err(error) => failures.push(error),
        }
    }
    match &failures[..] {
        [] => {}
        [only] => trace.add_damage(only),
        [first, more @ ..] => trace.add_damage(format!("{first}; {} more tensor files cannot be read", more.len())),
    }
}

fn read(folder: &Path, name: &str, described: &Numbers) -> Result<Arc<Numbers>> {
    let path = files::named_in(folder, name)?;
    let file = TensorFile::open(&path)?;
    let [(_, Item::Tensor(layout))] = &file.items[..] else {
        return Err(Error::malformed(&path, "it is not one plain tensor"));
    };
    let mut numbers = file.numbers(layout)?;
    let (found, expected) = (&numbers.content.shape[..], &described.content.shape[..]);
    if found != expected {
        return Err(Error::malformed(&path, format!("its shape is {found:?}, and its entry says {expected:?}")));
    }
    numbers.content.checksum = described.content.checksum;
    Ok(Arc::new(numbers))
}
