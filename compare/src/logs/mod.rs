//! Training logs as they really are: gigabytes long, coloured, and written by many processes at once.

mod blocks;
mod builder;
mod literal;
mod output;
mod pieces;
mod tokens;

pub use blocks::{Block, read_blocks};
pub use builder::{Builder, Place};
pub use literal::{Dict, Literal, serialize_float};
pub use output::{Sheet, write_file};
pub use pieces::{Piece, line_around, pieces};
pub use tokens::{Kind, Token, Tokens, depth_after, is_whole};
