//! An ATB dump as msit lays it out, with the `statistic.csv` that msprobe looks for in each token's folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::folder::plain;
use super::{Folder, write_bytes};
use crate::model::{CallIx, Datum, Tensor, Trace, plain_statistics};
use crate::read::Unit;
use crate::read::atb::bin::Description;
use crate::read::atb::names::{Slot, id_of};
use crate::read::atb::{self, statistic};
use crate::{Error, Result};

/// msit knows a dump by this name.
pub const ROOT: &str = "msit_dump";

pub fn write(trace: &Trace, unit: &Unit, root: &Path) -> Result<usize> {
    let process = format!("{}_{}", unit.folder.rank, trace.header.pid);
    let token = root.join("tensors").join(&process).join(unit.step.to_string());
    // An operation that ran twice has two records in each file.
    let mut files = BTreeMap::<(PathBuf, Slot), Vec<&Tensor>>::new();
    let (mut params, mut table) = (BTreeMap::new(), format!("{}\n", statistic::HEADER));
    for value in &trace.values {
        let (ids, classes) = lineage(trace, value.call);
        let path: PathBuf = ids.iter().zip(&classes).map(|(id, class)| format!("{id}_{class}")).collect();
        match (&value.datum, Slot::of(value)) {
            (Datum::Text(param), _) if &*value.slot == "param" => _ = params.insert(path, param),
            (Datum::Tensor(tensor), Some(slot)) => {
                // msprobe finds the file by what follows its own root's name.
                let file = match tensor.numbers.stored {
                    Some(_) => format!(
                        "atb_dump_data/data/{process}/{}/{}/{}/{}.bin",
                        unit.step,
                        path.display(),
                        slot.folder(),
                        slot.stem()
                    ),
                    None => "N/A".into(),
                };
                if slot.is_usual() {
                    let operation = format!("{},{},{}", classes.join("/"), classes[classes.len() - 1], ids.join("_"));
                    let tensor = format!("{},{},{}", slot.direction(), slot.index, cells(tensor));
                    table += &format!("{process},{},{operation},{tensor},{file}\n", unit.step);
                }
                files.entry((path, slot)).or_default().push(tensor);
            }
            _ => {}
        }
    }
    for ((path, slot), tensors) in &files {
        let mut folder = Folder::new(token.join(path).join(slot.folder()));
        folder.add(&slot.stem(), "bin", |out| tensors.iter().try_for_each(|tensor| write_record(tensor, out)))?;
    }
    for (path, param) in params {
        Folder::new(token.join(path)).add("op_param", "json", |out| Ok(out.write_all(param.as_bytes())?))?;
    }
    Folder::new(token).add("statistic", "csv", |out| Ok(out.write_all(table.as_bytes())?))?;
    copy_topology(unit, root, trace.header.pid)?;
    Ok(files.values().flatten().filter(|tensor| tensor.numbers.stored.is_some()).count())
}

/// The ids and the types from the outermost operation in, fit for a path. A scope of the program's own has no id.
fn lineage(trace: &Trace, call: CallIx) -> (Vec<String>, Vec<String>) {
    let describe = |call: CallIx| {
        let id = id_of(&trace[call].name).unwrap_or(trace.calls.len() as u64 + u64::from(call.0));
        (id.to_string(), plain(if trace[call].class.is_empty() { &trace[call].name } else { &trace[call].class }))
    };
    trace.lineage(call).map(describe).collect::<Vec<_>>().into_iter().rev().unzip()
}

/// In full, where the probes keep six decimals.
fn statistics(tensor: &Tensor) -> [String; 4] {
    plain_statistics(&tensor.numbers.content.summary)
        .map(|number| number.map_or("N/A".into(), |n| format!("{n:?}").to_lowercase()))
}

fn cells(tensor: &Tensor) -> String {
    let description = Description::of(tensor);
    format!("{},{},{}", description.names().join(","), description.dims("x"), statistics(tensor).join(","))
}

fn write_record(tensor: &Tensor, out: &mut impl Write) -> Result<()> {
    let (numbers, description) = (&tensor.numbers, Description::of(tensor));
    let (dtype, format, dims) = (description.dtype.0, description.format.0, description.dims(","));
    let (count, length, last_lines) = if numbers.stored.is_some() {
        let length = numbers.content.elements() * numbers.content.dtype.size() as u64;
        (1, length, format!("$Object.data=0,{length}"))
    } else {
        let [max, min, mean, norm] = statistics(tensor);
        (0, 0, format!("max={max}\nmin={min}\nmean={mean}\nl2norm={norm}"))
    };
    writeln!(out, "$Version=1.0\n$Object.Count={count}\n$Object.Length={length}")?;
    writeln!(out, "format={format}\ndtype={dtype}\ndims={dims}\n{last_lines}\n$End=1")?;
    write_bytes(numbers, out)
}

/// Once for each process.
fn copy_topology(unit: &Unit, root: &Path, pid: u32) -> Result<()> {
    for kind in ["layer", "model"] {
        let mut folder = Folder::new(root.join(kind).join(pid.to_string()));
        let files = if folder.path().exists() { Vec::new() } else { atb::topology_files(&unit.path, pid, kind)? };
        for path in files {
            let mut file = File::open(&path).map_err(Error::at(&path))?;
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            folder.add(&stem, "json", |out| Ok(io::copy(&mut file, out).map(drop)?))?;
        }
    }
    Ok(())
}
