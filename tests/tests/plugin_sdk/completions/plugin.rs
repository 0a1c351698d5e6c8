//! The SDK's tasks and tickets, from its own sources, on loom's threads.

#[path = "../../../../plugins/sdk/src/answer.rs"]
pub(super) mod answer;
#[path = "../../../../plugins/sdk/src/task.rs"]
pub(super) mod task;
#[path = "../../../../plugins/sdk/src/ticket.rs"]
pub(super) mod ticket;

/// In place of the SDK's `sync.rs`.
pub(super) mod sync {
    use std::sync::Arc;

    use futures_util::FutureExt;
    pub(super) use loom::sync::atomic::AtomicBool;
    use loom::thread::{self, JoinHandle};

    #[derive(Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    /// A runtime with a thread for each task.
    #[derive(Clone, Default)]
    pub(crate) struct Handle(Arc<std::sync::Mutex<Vec<JoinHandle<()>>>>);

    impl Handle {
        pub(super) fn enter(&self) -> &Self {
            self
        }

        pub(crate) fn spawn(&self, task: impl Future<Output = ()> + 'static) {
            let thread = thread::spawn(|| task.now_or_never().unwrap());
            self.0.lock().unwrap().push(thread);
        }

        pub(crate) fn join(&self) {
            let next = || self.0.lock().unwrap().pop();
            std::iter::from_fn(next).for_each(|thread| thread.join().unwrap());
        }
    }
}
