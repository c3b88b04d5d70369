//! What `torch.save` writes: a zip archive with one pickle, and one uncompressed member for each storage.

use std::collections::BTreeSet;
use std::io::Cursor;
use std::ops::Range;

use tensortap_format::DType;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Call, Id, Object, Pickle};
use super::{Item, Layout, Parsed};
use crate::model::Datum;

/// Newer types lie in an `UntypedStorage`, and each tensor names its own.
pub const STORAGES: [(DType, &str); 12] = [
    (DType::Bool, "BoolStorage"),
    (DType::U8, "ByteStorage"),
    (DType::I8, "CharStorage"),
    (DType::I16, "ShortStorage"),
    (DType::I32, "IntStorage"),
    (DType::I64, "LongStorage"),
    (DType::F16, "HalfStorage"),
    (DType::BF16, "BFloat16Storage"),
    (DType::F32, "FloatStorage"),
    (DType::F64, "DoubleStorage"),
    (DType::Complex64, "ComplexFloatStorage"),
    (DType::Complex128, "ComplexDoubleStorage"),
];

/// Their first argument is the tensor. The last is for devices whose memory torch cannot save directly.
const WRAPPERS: [&str; 3] =
    ["_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor"];

const MAX_NESTING: usize = 128;
/// Sharing lets a short pickle describe an endless tree. The walk is charged about the bytes that it takes up.
const BUDGET_PER_PICKLE_BYTE: usize = 512;
const MIN_BUDGET: usize = 1 << 20;
const MAX_BUDGET: usize = 2 << 30;
const COST_OF_A_VISIT: usize = size_of::<(String, Item)>();

/// With or without `torch.` in front.
pub fn dtype_named(name: &str) -> Option<DType> {
    let name = name.strip_prefix("torch.").unwrap_or(name);
    DType::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name))
}

pub(super) fn parse(bytes: &[u8], unopened: &mut BTreeSet<String>) -> Parsed<Vec<(String, Item)>> {
    let mut archive = Archive::open(bytes)?;
    if archive.member("byteorder").is_ok_and(|range| &bytes[range] != b"little") {
        return Err("it was written on a big-endian machine".into());
    }
    let program = &bytes[archive.member("data.pkl")?];
    let (pickle, budget) =
        (Pickle::parse(program)?, (program.len() * BUDGET_PER_PICKLE_BYTE).clamp(MIN_BUDGET, MAX_BUDGET));
    let mut walk = Walk { archive, pickle: &pickle, items: Vec::new(), unopened, budget };
    walk.visit(pickle.root, "", 0)?;
    Ok(walk.items)
}

struct Archive<'a> {
    bytes: &'a [u8],
    zip: ZipArchive<Cursor<&'a [u8]>>,
    /// All members lie in one folder, of any name.
    folder: Vec<u8>,
}

impl<'a> Archive<'a> {
    fn open(bytes: &'a [u8]) -> Parsed<Self> {
        let zip =
            ZipArchive::new(Cursor::new(bytes)).map_err(|error| format!("it is cut short or corrupt: {error}"))?;
        let folder = zip.file_names_raw().filter_map(|name| name.strip_suffix(b"data.pkl")).min_by_key(|at| at.len());
        let folder = folder.ok_or("it is a zip archive, but not one that torch.save wrote")?.into();
        Ok(Self { bytes, zip, folder })
    }

    /// Where a member lies in the file.
    fn member(&mut self, name: &str) -> Parsed<Range<usize>> {
        let index = self.zip.index_for_name_raw(&[&self.folder, name.as_bytes()].concat());
        let index = index.ok_or_else(|| format!("its member {name} is missing"))?;
        let member = self.zip.by_index_raw(index).map_err(|error| format!("its member {name} is corrupt: {error}"))?;
        if member.compression() != CompressionMethod::Stored {
            return Err("it was compressed after torch wrote it. Load it and save it again with torch.save".into());
        }
        let range =
            member.data_start().and_then(|start| Some(start as usize..start.checked_add(member.size())? as usize));
        range.filter(|range| range.end <= self.bytes.len()).ok_or_else(|| format!("its member {name} is cut short"))
    }
}

/// Flattens the pickled value, with a `.` before each level of nesting.
struct Walk<'a> {
    archive: Archive<'a>,
    pickle: &'a Pickle<'a>,
    items: Vec<(String, Item)>,
    unopened: &'a mut BTreeSet<String>,
    budget: usize,
}

impl Walk<'_> {
    fn visit(&mut self, id: Id, name: &str, depth: usize) -> Parsed<()> {
        if depth == MAX_NESTING {
            return Err(format!("its containers hold themselves, or nest more than {MAX_NESTING} deep"));
        }
        self.spend(COST_OF_A_VISIT + name.len())?;
        let pickle = self.pickle;
        let datum = match &pickle[id] {
            Object::None | Object::Global(..) => return Ok(()),
            Object::Bytes => {
                self.unopened.insert("builtins.bytes".into());
                return Ok(());
            }
            Object::Bool(value) => Datum::Bool(*value),
            Object::Int(value) => Datum::Int(*value),
            Object::Float(value) => Datum::Float(*value),
            Object::Text(text) => self.spend(text.len()).map(|()| Datum::Text((*text).into()))?,
            Object::Persistent(_) => Datum::Unreadable("it is a bare storage".into()),
            Object::Sequence(items) => return self.visit_elements(items, name, depth),
            Object::Dict(items) => return self.visit_pairs(items, name, depth),
            Object::Call(call) => return self.visit_call(call, name, depth),
        };
        self.items.push((name.into(), Item::Other(datum)));
        Ok(())
    }

    fn spend(&mut self, cost: usize) -> Parsed<()> {
        self.budget = self.budget.checked_sub(cost).ok_or("its containers are repeated beyond the limit")?;
        Ok(())
    }

    fn visit_elements(&mut self, items: &[Id], name: &str, depth: usize) -> Parsed<()> {
        items.iter().enumerate().try_for_each(|(position, &item)| self.visit(item, &nested(name, position), depth + 1))
    }

    fn visit_pairs(&mut self, items: &[Id], name: &str, depth: usize) -> Parsed<()> {
        items.as_chunks().0.iter().enumerate().try_for_each(|(position, &[key, value])| {
            let inner = match self.pickle[key] {
                Object::Text(key) => nested(name, key),
                Object::Int(key) => nested(name, key),
                _ => nested(name, position),
            };
            self.visit(value, &inner, depth + 1)
        })
    }

    fn visit_call(&mut self, call: &Call, name: &str, depth: usize) -> Parsed<()> {
        self.visit_pairs(&call.items, name, depth)?;
        self.visit_elements(&call.elements, name, depth)?;
        let pickle = self.pickle;
        let mut callee = pickle.global(call.callee);
        let mut arguments = pickle.sequence(call.arguments).unwrap_or_default();
        // A subclass of Tensor wraps the call that a plain tensor would make.
        if let (Some((_, "_rebuild_from_type_v2")), &[inner, _, inner_arguments, ..]) = (callee, arguments) {
            (callee, arguments) = (pickle.global(inner), pickle.sequence(inner_arguments).unwrap_or_default());
        }
        let callee = callee.unwrap_or(("builtins", "object"));
        self.spend(callee.0.len() + callee.1.len() + arguments.len())?;
        let item = match (callee, arguments) {
            (("collections", "OrderedDict" | "defaultdict"), _) => return Ok(()),
            ((_, wrapper), &[tensor, ..]) if WRAPPERS.contains(&wrapper) => {
                return self.visit(tensor, name, depth + 1);
            }
            ((_, "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_npu_tensor"), _) => {
                self.tensor(arguments)?
            }
            ((module, function), _) if function.starts_with("_rebuild") || module.starts_with("numpy") => {
                unreadable(format!("only {module}.{function} could rebuild it"))
            }
            ((module, class), _) => {
                self.unopened.insert(format!("{module}.{class}"));
                // Its attributes may hold tensors, as a whole pickled model's do.
                return match call.state {
                    Some(state) => self.visit(state, name, depth + 1),
                    None => self.visit_tensors_in(arguments, name, depth),
                };
            }
        };
        self.items.push((name.into(), item));
        Ok(())
    }

    /// A named tuple's fields are the arguments of its class. So is a `torch.device`'s name, which is no result.
    fn visit_tensors_in(&mut self, arguments: &[Id], name: &str, depth: usize) -> Parsed<()> {
        let known = self.items.len();
        self.visit_elements(arguments, name, depth)?;
        let is_tensor = |item: &Item| matches!(item, Item::Tensor(_) | Item::Other(Datum::Unreadable(_)));
        self.items.extract_if(known.., |(_, item)| !is_tensor(item)).for_each(drop);
        Ok(())
    }

    fn tensor(&mut self, arguments: &[Id]) -> Parsed<Item> {
        let pickle = self.pickle;
        let described = Described::of(pickle, arguments).ok_or("a tensor's description is corrupt")?;
        self.spend(size_of::<u64>() * (described.shape.len() + described.strides.len()) + described.key.len())?;
        let extras = arguments.get(6..).unwrap_or_default();
        let dtype = match extras.first().and_then(|&dtype| pickle.global(dtype)) {
            Some((_, name)) => dtype_named(name).ok_or(name),
            None => {
                STORAGES.iter().find(|(_, name)| *name == described.class).map(|known| known.0).ok_or(described.class)
            }
        };
        let dtype = match dtype {
            Ok(dtype) => dtype,
            Err(name) => return self.spend(name.len()).map(|()| unreadable(format!("its type is {name}"))),
        };
        if extras.iter().any(|&extra| matches!(&pickle[extra], Object::Dict(flags) if !flags.is_empty())) {
            return Ok(unreadable("it is a conjugated or negated view".into()));
        }
        let storage = self.archive.member(&format!("data/{}", described.key))?;
        let layout = Layout {
            dtype,
            shape: described.shape.into(),
            offset: described.offset.saturating_mul(dtype.size() as u64).saturating_add(storage.start as u64),
            strides: Some(described.strides.into_iter().map(|stride| stride as i64).collect()),
        };
        layout.view(&self.archive.bytes[..storage.end])?;
        Ok(Item::Tensor(layout))
    }
}

/// The arguments that every way of rebuilding a dense tensor begins with.
struct Described<'a> {
    class: &'a str,
    key: &'a str,
    offset: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
}

impl<'a> Described<'a> {
    fn of(pickle: &Pickle<'a>, arguments: &[Id]) -> Option<Self> {
        let &[storage, offset, shape, strides] = arguments.first_chunk()?;
        let Object::Persistent(storage) = pickle[storage] else { return None };
        let &[_, class, key] = pickle.sequence(storage)?.first_chunk()?;
        let counts = |id| pickle.sequence(id)?.iter().map(|&item| pickle.count(item)).collect::<Option<_>>();
        Some(Self {
            class: pickle.global(class)?.1,
            key: pickle.text(key)?,
            offset: pickle.count(offset)?,
            shape: counts(shape)?,
            strides: counts(strides)?,
        })
    }
}

fn nested(name: &str, key: impl std::fmt::Display) -> String {
    if name.is_empty() { key.to_string() } else { format!("{name}.{key}") }
}

fn unreadable(why: String) -> Item {
    Item::Other(Datum::Unreadable(why.into()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn archive(pickle: &[u8]) -> Vec<u8> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (name, bytes) in [("a/data.pkl", pickle), ("a/data/0", &[0; 16])] {
            zip.start_file(
                name,
                zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
            )
            .unwrap();
            zip.write_all(bytes).unwrap();
        }
        zip.finish().unwrap().into_inner()
    }

    /// Four floats of a storage, from an offset and with a stride that are given as opcodes.
    fn tensor(key: u8, offset: &[u8], stride: &[u8]) -> Vec<u8> {
        let start = b"ctorch._utils\n_rebuild_tensor_v2\n((Nctorch\nFloatStorage\nU\x01";
        archive(&[start, &[key][..], b"tQ", offset, b"K\x04\x85", stride, b"\x85tR."].concat())
    }

    fn problem(file: &[u8]) -> String {
        parse(file, &mut BTreeSet::new()).err().expect("it is refused")
    }

    #[test]
    fn archive_cut_short() {
        let whole = tensor(b'0', b"K\x00", b"K\x01");
        assert!(matches!(&parse(&whole, &mut BTreeSet::new()).unwrap()[..], [(_, Item::Tensor(_))]));
        assert!(problem(&whole[..whole.len() / 2]).contains("cut short"));
    }

    #[test]
    fn offset_that_leads_out_of_the_storage() {
        assert!(problem(&tensor(b'0', b"K\x01", b"K\x01")).contains("spans 16 bytes of an allocation that has 12"));
    }

    #[test]
    fn negative_stride() {
        assert!(problem(&tensor(b'0', b"K\x00", b"J\xff\xff\xff\xff")).contains("description is corrupt"));
    }

    #[test]
    fn storage_that_is_missing() {
        assert!(problem(&tensor(b'1', b"K\x00", b"K\x01")).contains("data/1 is missing"));
    }

    #[test]
    fn list_that_holds_itself() {
        assert!(problem(&archive(b"]q\x00h\x00a.")).contains("hold themselves"));
    }

    #[test]
    fn sharing_that_doubles_at_each_level() {
        let pickle = [b"N", &b"q\x00h\x00\x86".repeat(60)[..], b"."].concat();
        assert!(problem(&archive(&pickle)).contains("repeated beyond the limit"));
    }
}
