use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::fork::Process;

/// A global that begins anew in a forked child, where the parent's would have dead threads and held locks.
pub struct PerProcess<T>(AtomicPtr<(Process, T)>, PhantomData<T>);

impl<T: Default + Sync + 'static> PerProcess<T> {
    #[allow(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: it is null or came from a box that is never freed.
        let (process, value) = unsafe { self.0.load(Ordering::Acquire).as_ref() }?;
        process.is_current().then_some(value)
    }

    pub fn get_or_default(&self) -> &'static T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            if let Some(value) = self.get() {
                return value;
            }
            let own = Box::leak(Box::new((Process::current(), T::default())));
            _ = self.0.compare_exchange(seen, own, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}
