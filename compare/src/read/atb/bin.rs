//! ATB's `.bin` files: lines of `key=value` up to `$End`, and then the elements. A file may hold several of these.

use std::path::Path;
use std::sync::Arc;

use tensortap_format::acl::{AclDType, AclFormat};
use tensortap_format::{DType, Shape, TensorView};

use crate::model::{Datum, Numbers, Stored, StoredFile, Tensor};
use crate::read::Detail;
use crate::read::files::Parsed;
use crate::read::limits::check_shape;
use crate::read::statistics::summary;
use crate::{Error, Result};

pub const MAGIC: &[u8] = b"$Version=";
/// A real header is about a tenth of this.
const MAX_HEADER_BYTES: usize = 4096;
const STATISTICS: [&str; 4] = ["max", "min", "mean", "l2norm"];

#[derive(Clone)]
pub struct Record {
    pub description: Description,
    pub datum: Datum,
    /// The name that msprobe gives to the tensor with the same bytes, which this one leaves out.
    pub alias: Option<String>,
}

#[derive(Clone)]
pub struct Description {
    pub format: AclFormat,
    pub dtype: AclDType,
    pub dims: Shape,
}

impl Description {
    /// From names such as `float16` and `undefined(52)`.
    pub fn named(dtype: &str, format: &str, dims: Shape) -> Self {
        let number = |name: &str| name.strip_prefix("undefined(")?.strip_suffix(')')?.parse().ok();
        let dtype = AclDType::named(dtype).unwrap_or(AclDType(number(dtype).unwrap_or(-1)));
        Self { format: AclFormat::named(format).unwrap_or(AclFormat(number(format).unwrap_or(-1))), dtype, dims }
    }

    /// As ATB gave it. Our capture keeps what it cannot describe as bytes, with a layout such as `raw int4 nd [2,3]`.
    pub fn of(tensor: &Tensor) -> Self {
        let content = &tensor.numbers.content;
        if let ["raw", dtype, format, dims] = tensor.layout.split(' ').collect::<Vec<_>>()[..] {
            return Self::named(dtype, format, parse_dims(dims.trim_matches(['[', ']']), ',').unwrap_or_default());
        }
        let dtype = AclDType::of(content.dtype).and_then(AclDType::name).unwrap_or_default();
        Self::named(dtype, if tensor.layout.is_empty() { "nd" } else { &tensor.layout }, content.shape.clone())
    }

    /// Of the dtype and the format.
    pub fn names(&self) -> [String; 2] {
        [(self.dtype.name(), self.dtype.0), (self.format.name(), self.format.0)]
            .map(|(name, number)| name.map_or_else(|| format!("undefined({number})"), String::from))
    }

    pub fn dims(&self, separator: &str) -> String {
        self.dims.iter().map(u64::to_string).collect::<Vec<_>>().join(separator)
    }

    pub fn tensor(&self, numbers: Numbers) -> Datum {
        let [_, format] = self.names();
        let layout = if self.format == AclFormat::ND { String::new() } else { format };
        Datum::Tensor(Tensor { numbers: Arc::new(numbers), storage: 0, requires_grad: false, layout: layout.into() })
    }

    /// From max, min, mean and norm as the probes print them: a NaN spoils the last two alone.
    pub fn with_statistics(&self, statistics: [&str; 4]) -> Datum {
        let [max, min, mean, norm] = statistics.map(|text| text.parse::<f64>().ok());
        let Some(dtype) = self.dtype.dtype() else { return self.unread("its type is not supported") };
        if max.is_none() || min.is_none() {
            return self.unread("the dump has only its description");
        }
        let mut summary = summary([max, min, mean, norm]);
        summary.nan |= u64::from(norm.is_some_and(f64::is_nan));
        self.tensor(Numbers::described(dtype, self.dims.clone(), summary))
    }

    pub fn unread(&self, why: &str) -> Datum {
        let [dtype, _] = self.names();
        Datum::Unreadable(format!("{dtype} {:?}: {why}", &self.dims[..]).into())
    }
}

pub fn parse_dims(text: &str, separator: char) -> Option<Shape> {
    let dims: Shape = text.split_terminator(separator).map(|length| length.parse().ok()).collect::<Option<_>>()?;
    check_shape(&dims).is_ok().then_some(dims)
}

pub fn read(path: &Path, detail: Detail) -> Result<Vec<Record>> {
    let file = StoredFile::new(path.into(), false);
    let (length, mut start, mut records) = (file.bytes()?.len(), 0, Vec::new());
    while start < length || records.is_empty() {
        let header = Header::parse(&file.bytes()?[start..]).map_err(|problem| Error::malformed(path, problem))?;
        let offset = start + header.length;
        let payload = &file.bytes()?[offset..][..header.payload];
        let stored = Stored { file: file.clone(), offset: offset as u64, strides: None, digest: None };
        records.push(header.record(payload, &stored, detail).map_err(|problem| Error::malformed(path, problem))?);
        start = offset + header.payload;
    }
    Ok(records)
}

struct Header<'a> {
    fields: Vec<(&'a str, &'a str)>,
    length: usize,
    /// The length of the elements that follow, all of which are in the file.
    payload: usize,
}

impl<'a> Header<'a> {
    fn parse(bytes: &'a [u8]) -> Parsed<Self> {
        if !bytes.starts_with(MAGIC) {
            return Err(if bytes.is_empty() { "it is empty" } else { "it is not an ATB tensor, or is corrupt" }.into());
        }
        let mut header = Self { fields: Vec::new(), length: 0, payload: 0 };
        let mut lines = bytes[..bytes.len().min(MAX_HEADER_BYTES)].split_inclusive(|&byte| byte == b'\n');
        while header.fields.last().is_none_or(|(key, _)| *key != "$End") {
            let line = lines.next().and_then(|line| str::from_utf8(line).ok()).unwrap_or_default();
            let field = line.strip_suffix('\n').and_then(|line| line.split_once('='));
            header.fields.push(field.ok_or("its header is cut short or corrupt")?);
            header.length += line.len();
        }
        let rest = bytes.len() - header.length;
        header.payload = header.number("$Object.Length")?;
        if header.payload > rest {
            return Err(format!("it is cut short: it has {rest} of its {} bytes", header.payload));
        }
        Ok(header)
    }

    fn field(&self, key: &str) -> Option<&'a str> {
        self.fields.iter().find(|(known, _)| *known == key).map(|(_, value)| *value)
    }

    fn number<T: std::str::FromStr>(&self, key: &str) -> Parsed<T> {
        self.field(key).and_then(|text| text.parse().ok()).ok_or_else(|| format!("its header has no valid {key}"))
    }

    fn record(&self, payload: &[u8], stored: &Stored, detail: Detail) -> Parsed<Record> {
        let dims = self.field("dims").and_then(|text| parse_dims(text, ',')).ok_or("its header has no valid dims")?;
        let description =
            Description { format: AclFormat(self.number("format")?), dtype: AclDType(self.number("dtype")?), dims };
        let (alias, elements) = (self.field("data").map(String::from), description.dims.iter().product::<u64>());
        let datum = match description.dtype.dtype() {
            None => description.unread("its type is not supported"),
            Some(_) if alias.is_some() => description.unread("it is an alias of a tensor that the dump lacks"),
            Some(_) if payload.is_empty() && elements > 0 => {
                description.with_statistics(STATISTICS.map(|key| self.field(key).unwrap_or_default()))
            }
            Some(dtype) if detail == Detail::Outline && !matches!(dtype, DType::I32 | DType::I64) => {
                description.unread("it was not asked for")
            }
            Some(dtype) if payload.len() as u64 > elements * dtype.size() as u64 => {
                description.unread(&format!("it has {} bytes, more than its dims account for", payload.len()))
            }
            Some(dtype) => {
                let view = TensorView::row_major(payload, dtype, &description.dims);
                description.tensor(Numbers::of(&view.map_err(|error| format!("it is corrupt: {error}"))?, stored))
            }
        };
        Ok(Record { description, datum, alias })
    }
}
