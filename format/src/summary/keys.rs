//! The fixed pseudo-random numbers behind the hash and the sketch. They are part of the format.

use super::{BLOCK, BUCKETS, RUN};

/// The output function of SplitMix64.
pub const fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

#[derive(Clone, Copy)]
pub enum Stream {
    HashKey = 1,
    HashPage,
    Sign,
    RunRotation,
    BlockSigns,
    BlockRotation,
}

pub const fn random(stream: Stream, index: usize) -> u64 {
    mix(((stream as u64) << 56 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

macro_rules! table {
    ($length:expr, |$index:ident| $value:expr) => {{
        let mut table = [0 as _; $length];
        let mut $index = 0;
        while $index < $length {
            table[$index] = $value;
            $index += 1;
        }
        table
    }};
}

/// The hash works on pages of this many bytes.
pub const PAGE: usize = 4096;

/// Keeps vector loads from straddling cache lines.
#[repr(align(64))]
pub struct Aligned<T>(pub T);

/// One odd 32-bit key for each 32-bit word of a page, two to an entry.
pub static HASH_KEYS: Aligned<[u64; PAGE / 8]> =
    Aligned(table!(PAGE / 8, |i| random(Stream::HashKey, i) | 1 << 32 | 1));

/// The same keys, one to an entry.
pub static WORD_KEYS: Aligned<[u32; PAGE / 4]> =
    Aligned(table!(PAGE / 4, |i| (HASH_KEYS.0[i / 2] >> (i % 2 * 32)) as u32));

pub static SIGNS: Aligned<[f32; BLOCK]> =
    Aligned(table!(BLOCK, |i| if random(Stream::Sign, i) & 1 == 0 { 1.0 } else { -1.0 }));

pub static RUN_ROTATIONS: [usize; BLOCK / RUN] =
    table!(BLOCK / RUN, |i| random(Stream::RunRotation, i) as usize % BUCKETS);
