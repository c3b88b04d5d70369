//! FRACTAL_NZ, which stores a matrix in tiles: the columns in groups of C0, and each group row by row.

use std::sync::Arc;

use foldhash::HashMap;
use rayon::prelude::*;
use tensortap_format::Shape;

use crate::Result;
use crate::model::{Datum, Tensor, Trace};

const TILED: &str = "fractal_nz";
/// The layout of a tensor that was converted. Its rows and columns are still padded to whole tiles.
pub const UNTILED: &str = "nd, from fractal_nz";
const TILE_ROWS: u64 = 16;

/// `None` unless the tensor is tiled, stored, and has the dims of its tiles.
pub fn untiled(tensor: &Tensor) -> Option<Result<Tensor>> {
    let (batch, groups, rows, group_width) = match tensor.numbers.content.shape[..] {
        _ if !tensor.layout.starts_with(TILED) || tensor.numbers.content.elements() == 0 => return None,
        [batch, groups, rows, width] => (vec![batch], groups, rows, width),
        [ref batch @ .., groups, tiles, TILE_ROWS, width] => (batch.to_vec(), groups, tiles * TILE_ROWS, width),
        _ => return None,
    };
    let lengths = Shape::from_slice(&[batch.iter().product(), rows, groups, group_width]);
    let strides = [groups * rows * group_width, group_width, rows * group_width, 1].map(|stride| stride as i64);
    let shape = batch.into_iter().chain([rows, groups * group_width]).collect();
    let numbers = tensor.numbers.gathered(0, lengths, strides.into(), shape)?;
    Some(numbers.map(|numbers| Tensor { numbers: Arc::new(numbers), layout: UNTILED.into(), ..tensor.clone() }))
}

pub fn untile_all(trace: &mut Trace) {
    let address = |tensor: &Tensor| Arc::as_ptr(&tensor.numbers).addr();
    let is_tiled = |tensor: &Tensor| tensor.layout.starts_with(TILED);
    let tiled = trace.values.iter().filter_map(|value| value.tensor()).filter(|tensor| is_tiled(tensor));
    let distinct: HashMap<_, _> = tiled.map(|tensor| (address(tensor), tensor.clone())).collect();
    let converted: HashMap<_, _> = distinct.par_iter().map(|(&address, tensor)| (address, untiled(tensor))).collect();
    for index in 0..trace.values.len() {
        let Datum::Tensor(tensor) = &mut trace.values[index].datum else { continue };
        match converted.get(&address(tensor)).filter(|_| is_tiled(tensor)) {
            Some(Some(Ok(plain))) => *tensor = Tensor { storage: tensor.storage, ..plain.clone() },
            Some(Some(Err(error))) => trace.add_damage(error),
            _ => {}
        }
    }
}
