//! One `.npy` file for each tensor. Types that NumPy lacks are widened exactly, to float32 or complex64.

use std::io::Write;

use tensortap_format::element::decode;
use tensortap_format::entry::Content;

use super::{Folder, stored_values, write_bytes};
use crate::Result;
use crate::model::{Numbers, Trace, try_for_each_chunk};
use crate::read::files::npy::{MAGIC, type_code};

const ALIGNMENT: usize = 64;

pub fn write(trace: &Trace, folder: &mut Folder) -> Result<usize> {
    stored_values(trace).try_fold(0, |count, (value, numbers)| {
        folder.add(&trace.value_name(value), "npy", |out| write_array(numbers, out)).map(|_| count + 1)
    })
}

fn write_array(numbers: &Numbers, out: &mut impl Write) -> Result<()> {
    let dtype = numbers.content.dtype;
    if let Some(code) = type_code(dtype) {
        out.write_all(&header(&code, &numbers.content))?;
        return write_bytes(numbers, out);
    }
    out.write_all(&header(if dtype.is_complex() { "c8" } else { "f4" }, &numbers.content))?;
    let mut wide = Vec::new();
    let widen = |chunk: &[u8]| {
        decode(dtype, chunk, &mut wide);
        wide.iter().try_for_each(|&number| out.write_all(&(number as f32).to_le_bytes()))
    };
    numbers.read(|view| try_for_each_chunk(view, widen)).map(drop)
}

fn header(code: &str, content: &Content) -> Vec<u8> {
    let shape: String = content.shape.iter().map(|length| format!("{length},")).collect();
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    let (version, before) = ([1, 0], MAGIC.len() + 4);
    let length = (before + text.len() + 1).next_multiple_of(ALIGNMENT) - before;
    [MAGIC, &version, &(length as u16).to_le_bytes(), format!("{text:0$}\n", length - 1).as_bytes()].concat()
}
