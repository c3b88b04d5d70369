//! Replacing the four statistics of each tensor that has a file with the file's own numbers.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use rayon::prelude::*;

use super::entries::Entry;
use crate::model::{Datum, Numbers, Trace};
use crate::read::failures::Failures;
use crate::read::files;
use crate::{Error, Result};

const FOLDER: &str = "dump_tensor_data";

/// A tensor whose file cannot be read keeps its statistics.
pub fn load(process: &Path, entries: &mut [Entry], trace: &mut Trace) {
    let leaves = entries.iter_mut().flat_map(|entry| &mut entry.leaves);
    let with_files = leaves.filter_map(|leaf| match &mut leaf.datum {
        Datum::Tensor(tensor) => Some((leaf.file.as_deref()?, &mut tensor.numbers)),
        _ => None,
    });
    let with_files: Vec<_> = with_files.collect();
    let names: BTreeSet<_> = with_files.iter().map(|(name, _)| *name).collect();
    let loaded: HashMap<_, _> = names.into_par_iter().map(|name| (name, read(process, name))).collect();

    let (mut distinct, mut failures) = (HashMap::default(), Failures::default());
    for (name, numbers) in with_files {
        let described = &numbers.content;
        match &loaded[name] {
            // msprobe writes a tensor again for each call that touches it. One of the files will do.
            Ok(found) if found.content.shape == described.shape => {
                let mut content = found.content.clone();
                content.checksum = described.checksum;
                let key = (content.dtype, content.shape.clone(), content.summary.hash, content.summary.norm.to_bits());
                let new = || Arc::new(Numbers { content, stored: found.stored.clone() });
                *numbers = distinct.entry(key).or_insert_with(new).clone();
            }
            Ok(found) => {
                let (found, expected) = (&found.content.shape[..], &described.shape[..]);
                let problem = format!("its shape is {found:?}, and its entry says {expected:?}");
                failures.add(Error::malformed(&process.join(FOLDER).join(name), problem));
            }
            Err(error) => failures.add(error),
        }
    }
    failures.report(trace);
}

fn read(process: &Path, name: &str) -> Result<Arc<Numbers>> {
    let path = files::named_in(&process.join(FOLDER), name)?;
    match files::only_value(process, &path)? {
        Datum::Tensor(tensor) => Ok(tensor.numbers),
        _ => Err(Error::malformed(&path, "it is not one plain tensor")),
    }
}
