//! The loader's calls in flight, from its own sources, on loom's threads.

#[path = "../../../../core/loader/src/answer.rs"]
mod answer;
#[path = "../../../../core/loader/src/calls.rs"]
pub(super) mod calls;

/// In place of the loader's `sync.rs`.
mod sync {
    use std::{sync::atomic::Ordering, task::Waker};

    #[derive(Default)]
    pub(super) struct AtomicBool(loom::sync::atomic::AtomicBool);

    impl AtomicBool {
        pub(super) fn swap(&self, value: bool, order: Ordering) -> bool {
            self.0.swap(value, order)
        }

        /// loom lets a swap undo a plain store that it has not read, which no processor does.
        pub(super) fn store(&self, value: bool, order: Ordering) {
            self.swap(value, order);
        }
    }

    #[derive(Default)]
    pub(super) struct AtomicWaker(loom::sync::Mutex<Option<Waker>>);

    impl AtomicWaker {
        pub(super) fn register(&self, waker: &Waker) {
            self.0.lock().unwrap().replace(waker.clone());
        }

        pub(super) fn wake(&self) {
            let waker = self.0.lock().unwrap().take();
            waker.into_iter().for_each(Waker::wake);
        }
    }

    /// loom's own cannot be a static. This one lets it switch threads before each lock.
    pub(super) struct Mutex<T>(std::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(super) const fn new(value: T) -> Self {
            Self(std::sync::Mutex::new(value))
        }

        pub(super) fn lock(&self) -> std::sync::MutexGuard<'_, T> {
            loom::lazy_static!(static ref TURN: AtomicBool = AtomicBool::default(););
            TURN.swap(true, Ordering::AcqRel);
            self.0.lock().unwrap()
        }
    }
}

/// In place of the loader's `instance.rs`.
mod instance {
    pub(super) use super::super::link::Link as Instance;
}
