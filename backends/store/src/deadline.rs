//! Makes one folder's system calls under a deadline. Their callers hold a lock that all folders need,
//! so a drive that hangs must not keep them.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::Duration,
};

type Job = Box<dyn FnOnce() + Send>;

/// By default it makes each call on the caller's thread, with no deadline.
#[derive(Clone, Default)]
pub(crate) struct Deadline(Option<Arc<Worker>>);

struct Worker {
    jobs: mpsc::Sender<Job>,
    limit: Duration,
    /// The calls that have missed the limit, and have not ended.
    overdue: Arc<AtomicUsize>,
}

impl Deadline {
    /// Its thread ends with the last clone.
    pub(crate) fn start(limit: Duration) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let work = move || queue.into_iter().for_each(|job| job());
        thread::Builder::new().name("kvrack-table".into()).spawn(work)?;
        Ok(Self(Some(Arc::new(Worker { jobs, limit, overdue: Arc::default() }))))
    }

    /// A call that fails as `TimedOut` may still take effect. Until it has ended, others fail at once.
    pub(crate) fn call(
        &self,
        call: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let Some(worker) = &self.0 else { return call() };
        if worker.overdue.load(SeqCst) == 0 {
            let (reply, answer) = mpsc::channel();
            let _ = worker.jobs.send(Box::new(move || drop(reply.send(call()))));
            if let Ok(result) = answer.recv_timeout(worker.limit) {
                return result;
            }
            let overdue = worker.overdue.clone();
            overdue.fetch_add(1, SeqCst);
            let _ = worker.jobs.send(Box::new(move || _ = overdue.fetch_sub(1, SeqCst)));
        }
        Err(overdue(worker.limit))
    }

    /// Blocks until every call so far has ended.
    pub(crate) fn wait(&self) {
        let Some(worker) = &self.0 else { return };
        let (reply, answer) = mpsc::channel::<()>();
        let _ = worker.jobs.send(Box::new(move || drop(reply)));
        let _ = answer.recv();
    }
}

pub(crate) fn overdue(limit: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_call_is_made_behind_one_that_hangs_and_a_wait_outlasts_that() {
        let deadline = Deadline::start(Duration::from_millis(1)).unwrap();
        let ((release, released), (tell, made)) = (mpsc::channel::<()>(), mpsc::channel());
        let (first, second) = (tell.clone(), tell);
        let hung = deadline.call(move || {
            released.recv().unwrap();
            first.send(1).map_err(io::Error::other)
        });
        let refused = deadline.call(move || second.send(2).map_err(io::Error::other));
        assert_eq!([hung, refused].map(|it| it.unwrap_err().kind()), [io::ErrorKind::TimedOut; 2]);
        release.send(()).unwrap();
        deadline.wait();
        assert_eq!(Vec::from_iter(made.try_iter()), [1]);
    }
}
