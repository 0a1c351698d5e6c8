//! Sends one kind of request: so many at once, with retries, and never past a deadline.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use aws_sdk_s3::Client;
use kvrack_lock::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep_until, timeout_at},
};
use tracing::{Dispatch, instrument::WithSubscriber, subscriber::NoSubscriber};

use crate::{
    client::Clients,
    credentials::{CredentialSource, SigningClient},
    failure::Failure,
};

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
    signing: Mutex<SigningClient>,
    credentials: Arc<CredentialSource>,
    places: Semaphore,
}

/// The attempts at one request. It keeps its place while it backs off, which eases a store that
/// asks for fewer requests.
pub(crate) struct Attempts<'a> {
    _place: SemaphorePermit<'a>,
    owner: &'a LimitedClient,
    signing: SigningClient,
    deadline: Instant,
    made: u32,
}

impl LimitedClient {
    pub(crate) fn new(clients: &Clients, concurrency: usize) -> Self {
        let credentials = clients.credentials.clone();
        let signing = Mutex::new(credentials.adopt(clients.make()));
        Self { signing, credentials, places: Semaphore::new(concurrency) }
    }

    fn latest(&self) -> SigningClient {
        let mut signing = self.signing.lock();
        self.credentials.update(&mut signing);
        signing.clone()
    }

    pub(crate) async fn enter(&self, deadline: Instant) -> Result<Attempts<'_>, Failure> {
        match timeout_at(deadline, self.places.acquire()).await {
            Ok(Ok(_place)) if Instant::now() < deadline => {
                Ok(Attempts { _place, owner: self, signing: self.latest(), deadline, made: 0 })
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
            if let Some(result) = attempts.make(Box::pin(request(&attempts.client()))).await {
                return result;
            }
        }
    }
}

impl Attempts<'_> {
    /// The client for the next attempt.
    pub(crate) fn client(&self) -> Client {
        self.signing.client.clone()
    }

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
        if self.made == 0 && failure.may_be_stale_credentials() && self.reload_credentials().await {
            tracing::debug!("trying again with the credentials read anew, since {failure}");
            self.made += 1;
            return None;
        }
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

    /// Whether the next attempt has newer credentials.
    async fn reload_credentials(&mut self) -> bool {
        let reload = unheard(self.owner.credentials.reload(&self.signing));
        let has_newer = timeout_at(self.deadline, reload).await.unwrap_or(false);
        self.signing = self.owner.latest();
        has_newer
    }
}
