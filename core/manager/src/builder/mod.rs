//! From a config to an open manager.

mod absent;
mod backends;
mod check;
mod folders;
mod listeners;
mod migrate;
mod open;
mod plan;
mod registry;
mod successor;

use std::sync::Arc;

use kvrack_backend::{Error, EvictionPolicy, Factory, Listener};
use kvrack_config::Config;
use kvrack_policy::{self as policy, MakePolicy};

pub use self::{
    check::{Checked, CheckedTier},
    listeners::CheckedListener,
    migrate::Migrated,
    successor::{Restored, Successor},
};
use crate::{api::Manager, clock::Clock};

/// A config, and the backends and hooks that it may name.
#[must_use]
pub struct Builder {
    config: Config,
    factories: Vec<Arc<dyn Factory>>,
    /// Another name, and the type that it stands for.
    aliases: Vec<(String, String)>,
    policies: Vec<(String, MakePolicy)>,
    /// In a mutex only so that a builder can be shared between threads.
    listeners: kvrack_lock::Mutex<Vec<Box<dyn Listener>>>,
    clock: Option<Box<dyn Clock>>,
    times_lock_in_cpu: bool,
    /// A server's tiers are the same from one start to the next, even those that keep no chunk.
    is_server: bool,
    /// The name of the store that its only tier must be, if it opens one for another manager's clear.
    absent_store: Option<String>,
}

impl Manager {
    /// Starts to put a manager together. It knows no backend until it is given some.
    pub fn builder(config: Config) -> Builder {
        let (policies, listeners) = (policy::built_in(), Default::default());
        Builder {
            config,
            factories: Vec::new(),
            aliases: Vec::new(),
            policies,
            listeners,
            clock: None,
            times_lock_in_cpu: false,
            is_server: false,
            absent_store: None,
        }
    }
}

impl Builder {
    /// Links a type of backend in, in place of any with the same name. Other types are looked for
    /// in the plugin folders.
    pub fn backend(mut self, factory: impl Factory) -> Self {
        self.factories.retain(|known| !known.name().eq_ignore_ascii_case(factory.name()));
        self.factories.push(Arc::new(factory));
        self
    }

    /// Lets a config write `alias` for the type `name`, whether that is linked in or a plugin. A
    /// backend that is itself called `alias` comes first.
    #[doc(hidden)]
    pub fn alias(mut self, alias: &str, name: &str) -> Self {
        self.aliases.push((alias.into(), name.into()));
        self
    }

    /// Adds a policy that a tier can name as its `eviction`, in place of any with the same name.
    pub fn policy(
        mut self,
        name: &str,
        make: impl Fn() -> Box<dyn EvictionPolicy> + Send + Sync + 'static,
    ) -> Self {
        self.policies.retain(|(known, _)| !known.eq_ignore_ascii_case(name));
        self.policies.push((name.into(), Arc::new(make)));
        self
    }

    /// Adds a listener.
    pub fn listener(mut self, listener: impl Listener) -> Self {
        self.listeners.get_mut().push(Box::new(listener));
        self
    }

    /// Gives the policies another clock than the time since the start.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Some(Box::new(clock)), ..self }
    }

    /// Has `Status::lock_holds` count CPU time, so that a thread that loses its core adds nothing.
    #[doc(hidden)]
    pub fn time_lock_in_cpu(self) -> Self {
        Self { times_lock_in_cpu: true, ..self }
    }

    /// Names the config's file, and the variables that changed it, in front of an error.
    fn blame(&self, error: Error) -> Error {
        let has_origin = self.config.file.is_some() || !self.config.variables.is_empty();
        if has_origin { error.context(self.config.origin()) } else { error }
    }
}
