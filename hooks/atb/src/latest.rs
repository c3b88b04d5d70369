//! A value that is read without a lock and replaced seldom. Old values are kept, since a reader may hold one.

use std::marker::PhantomData;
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
    pub fn new(value: T) -> Self {
        let first = Box::into_raw(Box::new(Version { value, _older: std::ptr::null_mut() }));
        Self { newest: AtomicPtr::new(first), shared: PhantomData }
    }

    #[inline]
    pub fn get(&self) -> &'static T {
        // SAFETY: the pointer comes from a box that is never changed or freed.
        unsafe { &(*self.newest.load(Ordering::Acquire)).value }
    }

    pub fn replace(&self, value: T) {
        let newer = Version { value, _older: self.newest.load(Ordering::Acquire) };
        self.newest.store(Box::into_raw(Box::new(newer)), Ordering::Release);
    }
}
