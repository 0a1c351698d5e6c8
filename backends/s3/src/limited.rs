//! Sends one kind of request: so many at once, with retries, and never past a deadline.

use std::{sync::LazyLock, time::Duration};

use aws_sdk_s3::Client;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep_until, timeout_at},
};
use tracing::{Dispatch, instrument::WithSubscriber, subscriber::NoSubscriber};

use crate::failure::Failure;

const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

/// Takes the SDK's log of a request, which shows the access key's id. `Dispatch::none` would do,
/// but it can turn those messages off for a host program's own requests too.
static UNHEARD: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));

/// Every request must pass through here.
pub(crate) fn unheard<F: Future>(request: F) -> impl Future<Output = F::Output> {
    request.with_subscriber(UNHEARD.clone())
}

/// It has connections of its own, so that no lookup waits behind a payload, even in HTTP/2.
pub(crate) struct LimitedClient {
    pub(crate) client: Client,
    places: Semaphore,
}

/// The attempts at one request. It keeps its place while it backs off, which eases a store that
/// asks for fewer requests.
pub(crate) struct Attempts<'a> {
    _place: SemaphorePermit<'a>,
    deadline: Instant,
    made: u32,
}

impl LimitedClient {
    pub(crate) fn new(client: Client, concurrency: usize) -> Self {
        Self { client, places: Semaphore::new(concurrency) }
    }

    pub(crate) async fn enter(&self, deadline: Instant) -> Result<Attempts<'_>, Failure> {
        match timeout_at(deadline, self.places.acquire()).await {
            Ok(Ok(_place)) if Instant::now() < deadline => {
                Ok(Attempts { _place, deadline, made: 0 })
            }
            _ => Err(Failure::Late),
        }
    }

    pub(crate) async fn send<T, E: Into<Failure>, F: Future<Output = Result<T, E>>>(
        &self,
        deadline: Instant,
        request: impl Fn(&Client) -> F,
    ) -> Result<T, Failure> {
        let mut attempts = self.enter(deadline).await?;
        loop {
            // The SDK's futures are large, and most of a batch only waits for a place.
            if let Some(result) = attempts.make(Box::pin(request(&self.client))).await {
                return result;
            }
        }
    }
}

impl Attempts<'_> {
    /// The request's result, or `None` once it is time for another attempt.
    pub(crate) async fn make<T, E: Into<Failure>>(
        &mut self,
        attempt: impl Future<Output = Result<T, E>>,
    ) -> Option<Result<T, Failure>> {
        let failure = match timeout_at(self.deadline, unheard(attempt)).await {
            Ok(Ok(answer)) => return Some(Ok(answer)),
            Ok(Err(error)) => error.into(),
            Err(_) => Failure::Late,
        };
        let backoff = (FIRST_BACKOFF * (1 << self.made)).min(LONGEST_BACKOFF);
        let next = Instant::now() + backoff.mul_f64(0.5 + fastrand::f64());
        self.made += 1;
        if self.made >= failure.attempts() || next >= self.deadline {
            return Some(Err(failure));
        }
        tracing::debug!("trying again, since {failure}");
        sleep_until(next).await;
        None
    }
}
