//! NumPy's `.npy`.

use tensortap_format::{DType, Shape, TensorView};

use super::{Item, Layout, Parsed};
use crate::logs::{Builder, Literal};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself refuses a longer one.
const MAX_HEADER_BYTES: usize = 10_000;

/// NumPy's name for a type, without the byte order; `None` if it has no such type.
pub fn type_code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::Bool => 'b',
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 'u',
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 'i',
        DType::F16 | DType::F32 | DType::F64 => 'f',
        DType::Complex64 | DType::Complex128 => 'c',
        DType::F8E4M3 | DType::F8E5M2 | DType::BF16 | DType::Complex32 => return None,
    };
    Some(format!("{kind}{}", dtype.size()))
}

pub(super) fn parse(bytes: &[u8]) -> Parsed<Item> {
    let (text, offset) = header(bytes)?;
    let (description, is_fortran, shape) = fields(&text).ok_or("its header is corrupt, or its elements are records")?;
    let (byte_order, code) = description.split_at_checked(1).unwrap_or_default();
    let dtype = DType::ALL.into_iter().find(|&dtype| type_code(dtype).as_deref() == Some(code));
    let dtype = dtype.ok_or_else(|| format!("its elements are {description}, which are not plain numbers"))?;
    if byte_order == ">" && dtype.size() > 1 {
        return Err(format!("it is big-endian. Save it again after .astype('<{code}')"));
    }
    let strides = is_fortran.then(|| {
        let reversed: Shape = shape.iter().rev().copied().collect();
        TensorView::row_major_strides(&reversed).into_iter().rev().collect()
    });
    Ok(Item::Tensor(Layout { dtype, shape, offset: offset as u64, strides }))
}

/// Its text, and where it ends.
fn header(bytes: &[u8]) -> Parsed<(String, usize)> {
    let (length, rest) = match bytes[MAGIC.len()..] {
        [1, _, a, b, ref rest @ ..] => (u16::from_le_bytes([a, b]).into(), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
        _ => return Err("its header is cut short, or of an unknown version".into()),
    };
    let text = rest.get(..length).filter(|_| length <= MAX_HEADER_BYTES);
    let text = text.ok_or_else(|| format!("its header claims {length} bytes, in a file of {}", bytes.len()))?;
    Ok((String::from_utf8_lossy(text).into(), bytes.len() - rest.len() + length))
}

/// From `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
fn fields(text: &str) -> Option<(String, bool, Shape)> {
    let items = text.trim_end().strip_suffix('}')?.trim_end_matches([' ', ',']);
    let Literal::Dict(fields) = Builder::parse(&format!("{items}}}"))? else { return None };
    let (Literal::Bool(is_fortran), Literal::Object(shape)) = (fields.get("fortran_order")?, fields.get("shape")?)
    else {
        return None;
    };
    let lengths = shape.strip_prefix('(')?.strip_suffix(')')?.trim().split_terminator(',');
    let shape = lengths.map(|length| length.trim().parse().ok()).collect::<Option<_>>()?;
    Some((fields.get("descr")?.text()?.into(), *is_fortran, shape))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read::files::check_total_size;

    fn problem(description: &str, shape: &str, data: &[u8]) -> String {
        let header = format!("{{'descr': {description}, 'fortran_order': False, 'shape': {shape}, }}\n");
        let file = [MAGIC, &[1, 0, header.len() as u8, 0], header.as_bytes(), data].concat();
        parse(&file).and_then(|item| check_total_size(&file, &[(String::new(), item)])).unwrap_err()
    }

    #[test]
    fn header_longer_than_the_file() {
        assert!(parse(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{").err().unwrap().contains("claims 4294967295 bytes"));
    }

    #[test]
    fn data_cut_short() {
        assert!(problem("'<f4'", "(3,)", &[0; 8]).contains("spans 12 bytes"));
    }

    #[test]
    fn shape_beyond_any_memory() {
        assert!(problem("'<f4'", "(4294967296, 4294967296)", &[]).contains("2^48"));
    }

    #[test]
    fn pickled_objects() {
        assert!(problem("'|O'", "(1,)", &[]).contains("not plain numbers"));
    }

    #[test]
    fn records() {
        assert!(problem("[('a', '<f4')]", "(1,)", &[0; 4]).contains("records"));
    }

    #[test]
    fn big_endian() {
        assert!(problem("'>f4'", "(1,)", &[0; 4]).contains("astype('<f4')"));
    }
}
