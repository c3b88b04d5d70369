//! NumPy's `.npy`.

use npyz::{NpyHeader, Order};
use tensortap_format::{DType, Shape, TensorView};

use super::{Item, Layout, Parsed};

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
    check_header(bytes)?;
    let mut rest = bytes;
    let header = NpyHeader::from_reader(&mut rest).map_err(|error| format!("its header is corrupt: {error}"))?;
    let description = header.dtype().descr();
    let (byte_order, code) = description.trim_matches('\'').split_at_checked(1).unwrap_or_default();
    let dtype = DType::ALL.into_iter().find(|&dtype| type_code(dtype).as_deref() == Some(code));
    let dtype = dtype.ok_or_else(|| format!("its elements are {description}, which are not plain numbers"))?;
    if byte_order == ">" && dtype.size() > 1 {
        return Err(format!("it is big-endian. Save it again after .astype('<{code}')"));
    }
    let shape = Shape::from(header.shape());
    let strides = (header.order() == Order::Fortran).then(|| {
        let reversed: Shape = shape.iter().rev().copied().collect();
        TensorView::row_major_strides(&reversed).into_iter().rev().collect()
    });
    let layout = Layout { dtype, shape, offset: (bytes.len() - rest.len()) as u64, strides };
    layout.view(bytes)?;
    Ok(Item::Tensor(layout))
}

/// npyz allocates whatever length a header claims, and backtracks for ever on deeply nested brackets.
fn check_header(bytes: &[u8]) -> Parsed<()> {
    let (length, text) = match bytes[MAGIC.len()..] {
        [1, _, a, b, ref text @ ..] => (u16::from_le_bytes([a, b]).into(), text),
        [2 | 3, _, a, b, c, d, ref text @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, text),
        _ => return Err("its header is cut short, or of an unknown version".into()),
    };
    let text = text.get(..length).filter(|_| length <= MAX_HEADER_BYTES);
    let text = text.ok_or_else(|| format!("its header claims {length} bytes, in a file of {}", bytes.len()))?;
    // Plain numbers need one for the dictionary and one for the shape.
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > 2 {
        return Err("its elements are records, which are not plain numbers".into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(description: &str, shape: &str, data: &[u8]) -> String {
        let header = format!("{{'descr': {description}, 'fortran_order': False, 'shape': {shape}, }}\n");
        let file = [MAGIC, &[1, 0, header.len() as u8, 0], header.as_bytes(), data].concat();
        parse(&file).err().expect("it is refused")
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
        assert!(problem("'<f4'", "(1000000000, 1000000)", &[]).contains("2^40"));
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
