//! Where in the pinned pool each copy goes. Room is freed in the order in which it was taken.

use std::ops::Range;

pub const ALIGNMENT: usize = 64;

/// Positions count bytes since the start, and never wrap.
pub struct Ring {
    capacity: usize,
}

impl Ring {
    pub fn new(bytes: usize) -> Self {
        Self { capacity: bytes.max(4 * ALIGNMENT).next_multiple_of(2 * ALIGNMENT) }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// An empty ring has room for this much in one stretch, wherever it stands.
    pub fn largest_piece(&self) -> usize {
        self.capacity / 2
    }

    /// The positions for `length` bytes after those `taken`, such that they do not go round the end.
    pub fn place(&self, taken: usize, length: usize) -> Range<usize> {
        let length = length.next_multiple_of(ALIGNMENT);
        let fits = self.offset(taken) + length <= self.capacity;
        let start = if fits { taken } else { taken.next_multiple_of(self.capacity) };
        start..start + length
    }

    pub fn is_free(&self, place: &Range<usize>, freed: usize) -> bool {
        place.end - freed <= self.capacity
    }

    pub fn offset(&self, position: usize) -> usize {
        position % self.capacity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_piece_fits_an_empty_ring_wherever_it_stands() {
        let ring = Ring::new(1000);
        for taken in (0..3 * ring.capacity()).step_by(ALIGNMENT) {
            for length in 1..=ring.largest_piece() {
                let place = ring.place(taken, length);
                assert!(place.start >= taken && ring.is_free(&place, taken));
                assert!(ring.offset(place.start) + length <= ring.capacity());
            }
        }
    }
}
