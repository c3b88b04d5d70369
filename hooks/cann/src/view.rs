//! An `aclTensor` as the program made it. CANN's dump records give only its first address and its storage's size.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use tensortap_capture::device::library::{find, find_bound};
use tensortap_format::acl::AclDType;
use tensortap_format::{Strides, TensorView};

use crate::OPERATOR_LIBRARY;

/// An `aclTensor` or an `aclTensorList`. Only CANN makes values of this type, and they are null or alive.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handle(*const c_void);

#[derive(Clone)]
pub struct View {
    pub storage: usize,
    pub geometry: Geometry,
}

/// Everything counts elements.
#[derive(Clone, PartialEq)]
pub struct Geometry {
    pub dtype: AclDType,
    pub dims: Strides,
    pub strides: Strides,
    pub offset: i64,
    pub storage_elements: i64,
}

impl View {
    pub fn first(&self) -> usize {
        let size = self.geometry.dtype.dtype().map_or(1, |dtype| dtype.size());
        self.storage.wrapping_add((self.geometry.offset as usize).wrapping_mul(size))
    }
}

impl Geometry {
    pub fn is_inside_storage(&self) -> bool {
        let shape: Vec<_> = self.dims.iter().map(|&length| length as u64).collect();
        TensorView::span(tensortap_format::DType::U8, &shape, &self.strides).is_ok_and(|span| {
            let [low, high] = [span.start, span.end].map(|end| self.offset.saturating_add(end as i64));
            span.is_empty() || (low >= 0 && high <= self.storage_elements)
        })
    }
}

pub fn elements(dims: &[i64]) -> i64 {
    dims.iter().fold(1, |count, &length| count.saturating_mul(length))
}

/// Nothing for a null tensor, which CANN's records leave out too. `None` for one that cannot be read.
pub fn of_tensor(tensor: Handle) -> Vec<Option<View>> {
    Vec::from_iter((!tensor.0.is_null()).then(|| Getters::loaded()?.view(tensor)))
}

pub fn of_list(list: Handle) -> Vec<Option<View>> {
    let Some(getters) = Getters::loaded().filter(|_| !list.0.is_null()) else { return Vec::new() };
    let members = (0..read(getters.list_size, list).unwrap_or(0)).map(|index| match getters.list_member {
        // SAFETY: the list is alive, and the index is below its size.
        Some(member) => of_tensor(unsafe { member(list, index) }),
        None => vec![None],
    });
    members.flatten().collect()
}

type Getter<T> = extern "C" fn(Handle, &mut T) -> i32;
type ArrayGetter = extern "C" fn(Handle, &mut *mut i64, &mut usize) -> i32;

struct Getters {
    dims: ArrayGetter,
    strides: ArrayGetter,
    storage_dims: ArrayGetter,
    offset: Getter<i64>,
    dtype: Getter<i32>,
    address: Getter<usize>,
    list_size: Getter<u64>,
    /// `aclTensorList::operator[] const`, as C has no way to a list's members.
    list_member: Option<unsafe extern "C" fn(Handle, u64) -> Handle>,
    delete_array: unsafe extern "C" fn(*mut i64),
}

impl Getters {
    fn loaded() -> Option<&'static Self> {
        static FOUND: OnceLock<Option<Getters>> = OnceLock::new();
        // SAFETY: the fields have the types that acl_meta.h declares.
        let find_all = || unsafe {
            Some(Self {
                dims: find(OPERATOR_LIBRARY, c"aclGetViewShape")?,
                strides: find(OPERATOR_LIBRARY, c"aclGetViewStrides")?,
                storage_dims: find(OPERATOR_LIBRARY, c"aclGetStorageShape")?,
                offset: find(OPERATOR_LIBRARY, c"aclGetViewOffset")?,
                dtype: find(OPERATOR_LIBRARY, c"aclGetDataType")?,
                address: find(OPERATOR_LIBRARY, c"aclGetRawTensorAddr")?,
                list_size: find(OPERATOR_LIBRARY, c"aclGetTensorListSize")?,
                list_member: find(OPERATOR_LIBRARY, c"_ZNK13aclTensorListixEm"),
                // The one that goes with the `new[]` that CANN was bound to, should the host have its own allocator.
                delete_array: find_bound(OPERATOR_LIBRARY, c"_ZdaPv")?,
            })
        };
        FOUND.get_or_init(find_all).as_ref()
    }

    fn view(&self, tensor: Handle) -> Option<View> {
        let geometry = Geometry {
            dtype: AclDType(read(self.dtype, tensor)?),
            dims: self.array(self.dims, tensor)?,
            strides: self.array(self.strides, tensor)?,
            offset: read(self.offset, tensor)?,
            storage_elements: elements(&self.array(self.storage_dims, tensor)?),
        };
        Some(View { storage: read(self.address, tensor)?, geometry })
    }

    fn array(&self, getter: ArrayGetter, tensor: Handle) -> Option<Strides> {
        let (mut numbers, mut count) = (null_mut(), 0);
        (getter(tensor, &mut numbers, &mut count) == 0).then(|| {
            // SAFETY: the getter made an array of `count` numbers with `new[]`, and it is ours to delete.
            unsafe {
                let copy = (0..count).map(|index| numbers.add(index).read()).collect();
                (self.delete_array)(numbers);
                copy
            }
        })
    }
}

fn read<T: Default>(getter: Getter<T>, handle: Handle) -> Option<T> {
    let mut value = T::default();
    (getter(handle, &mut value) == 0).then_some(value)
}
