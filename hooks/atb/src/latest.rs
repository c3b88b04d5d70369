//! A value that is read without a lock and replaced seldom. Old values are kept, since a reader may hold one.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

pub struct Latest<T: 'static> {
    newest: AtomicPtr<Version<T>>,
    shared: PhantomData<&'static T>,
}

struct Version<T> {
    value: T,
    /// Keeps old values reachable, or the host's leak checker would report them.
    _older: *mut Version<T>,
}

impl<T> Latest<T> {
    pub const fn empty() -> Self {
        Self { newest: AtomicPtr::new(null_mut()), shared: PhantomData }
    }

    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or comes from a box that is never changed or freed once it is published.
        unsafe { self.newest.load(Ordering::Acquire).as_ref() }.map(|version| &version.value)
    }

    /// Publishes `value` if there is none yet or the present one `is_outdated`, unless another thread is first.
    pub fn replace_if(&self, is_outdated: impl FnOnce(&T) -> bool, value: T) {
        let older = self.newest.load(Ordering::Acquire);
        if self.get().is_none_or(is_outdated) {
            let newer = Box::into_raw(Box::new(Version { value, _older: older }));
            if self.newest.compare_exchange(older, newer, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: it was boxed just now, and no other thread has seen it.
                drop(unsafe { Box::from_raw(newer) });
            }
        }
    }
}
