//! Wakes a model on all its workers or on none.

use kvrack_backend::Result;

/// One rank of a model, as [`wake`] sees it. [`Model`](super::Model) is one, and a proxy for a rank
/// in another process can be.
pub trait Worker {
    /// Gets all the memory that it needs to wake, or fails and holds none.
    fn reserve(&self) -> Result<()>;

    /// Starts to serve from what it has reserved.
    fn commit(&self) -> Result<()>;

    /// Goes back to sleep from `reserve`, whether or not it has committed since.
    fn abort(&self) -> Result<()>;
}

/// Reserves on every worker, and then commits on every one. After a failure it aborts all that
/// have reserved.
///
/// List the workers of all models in the same order of devices. Otherwise two models that wake at
/// once can each take a device that the other needs, and both fail.
pub fn wake(workers: &[&dyn Worker]) -> Result<()> {
    let on_all = |step: &dyn Fn(&dyn Worker) -> Result<()>| {
        let mut ranks = workers.iter().enumerate();
        ranks.try_for_each(|(rank, worker)| step(*worker).map_err(|error| (rank, error)))
    };
    let (reserved, (rank, error)) = match on_all(&|worker| worker.reserve()) {
        Err(failure) => (failure.0, failure),
        Ok(()) => match on_all(&|worker| worker.commit()) {
            Err(failure) => (workers.len(), failure),
            Ok(()) => return Ok(()),
        },
    };
    let mut error = error.context(format!("worker {rank} cannot wake"));
    for (rank, worker) in workers[..reserved].iter().enumerate().rev() {
        if let Err(failure) = worker.abort() {
            error = error.context(format!("worker {rank} may still hold pages ({failure})"));
        }
    }
    Err(error)
}
