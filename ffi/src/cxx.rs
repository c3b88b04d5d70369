//! libstdc++'s strings and vectors, as C++ hands them over by reference. They are only ever read.

use std::borrow::Cow;

/// A `std::string` of either ABI.
pub trait CxxString {
    fn bytes(&self) -> &[u8];

    fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes())
    }
}

/// `_GLIBCXX_USE_CXX11_ABI=0`: a pointer to the characters, which follow their length, capacity and reference count.
#[repr(C)]
pub struct OldString(*const u8);

/// `_GLIBCXX_USE_CXX11_ABI=1`.
#[repr(C)]
pub struct NewString {
    characters: *const u8,
    length: usize,
    short_or_capacity: [u8; 16],
}

#[repr(C)]
pub struct CxxVector<T> {
    begin: *const T,
    end: *const T,
    capacity_end: *const T,
}

impl CxxString for OldString {
    fn bytes(&self) -> &[u8] {
        // SAFETY: only C++ makes values of this type, and it keeps the length three words before the characters.
        unsafe { std::slice::from_raw_parts(self.0, self.0.cast::<usize>().sub(3).read()) }
    }
}

impl CxxString for NewString {
    fn bytes(&self) -> &[u8] {
        // SAFETY: only C++ makes values of this type, and its pointer is never null.
        unsafe { std::slice::from_raw_parts(self.characters, self.length) }
    }
}

impl<T> CxxVector<T> {
    pub fn items(&self) -> &[T] {
        if self.begin.is_null() {
            return &[];
        }
        // SAFETY: only C++ makes values of this type, and both pointers are into its one allocation.
        unsafe { std::slice::from_raw_parts(self.begin, self.end.offset_from_unsigned(self.begin)) }
    }
}
