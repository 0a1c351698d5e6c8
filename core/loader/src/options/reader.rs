//! [`Options`] for a caller that can neither handle an error at each key nor free what it gets.

use std::{
    collections::HashSet,
    ffi::{CString, c_char},
    ptr,
};

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Error, ErrorKind, Options, Result, Secret, Settings, show_size};
use serde_json::{Map, Value};

/// Which of a plugin's functions the settings go to.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Describe,
    Open,
}

/// What a plugin has read of its options during one call.
pub(crate) struct Reader<'a> {
    settings: &'a Settings,
    purpose: Purpose,
    /// Knows which keys are unread and what to show. After a failure it is the first error.
    options: Result<Options<'a>>,
    /// Each type and key that `options` has been asked for.
    asked: HashSet<(&'static str, String)>,
    /// Not so if the plugin parses the JSON itself, as one in Rust does.
    is_used: bool,
    /// Defaults in effect that `options` does not know of.
    defaults: Map<String, Value>,
    /// What the plugin holds pointers into.
    texts: Vec<CString>,
    lists: Vec<Vec<*const c_char>>,
    messages: Vec<String>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(settings: &'a Settings, purpose: Purpose) -> Self {
        let (asked, defaults, texts, lists, messages) = Default::default();
        let options = settings.options();
        Self { settings, purpose, options, asked, is_used: false, defaults, texts, lists, messages }
    }

    /// What to show of the options: those that the plugin has read here, and then its `own`.
    /// It fails as `finish` does, so a plugin that ignores a mistake hides none.
    pub(crate) fn shown(&mut self, own: Map<String, Value>) -> Result<Map<String, Value>> {
        let mut shown = if self.is_used { self.finish()? } else { Map::new() };
        shown.extend(own);
        Ok(shown)
    }

    /// [`Options`] gives a value only once, but a plugin may ask again, as when its `open` calls its
    /// `describe`. So the value comes from a new one.
    pub(super) fn ask<T>(
        &mut self,
        kind: &'static str,
        key: &str,
        get: impl Fn(&mut Options<'_>) -> Result<T>,
    ) -> Result<T> {
        self.is_used = true;
        if let Ok(options) = &mut self.options
            && self.asked.insert((kind, key.to_owned()))
        {
            get(options)?;
        }
        get(&mut self.settings.options()?)
    }

    pub(super) fn size(&mut self, key: &str, fallback: u64) -> Result<u64> {
        let size = self.ask("size", key, |options| options.size(key))?;
        if size.is_none() && fallback != u64::MAX {
            self.defaults.insert(key.to_owned(), show_size(fallback).into());
        }
        Ok(size.unwrap_or(fallback))
    }

    /// A config may be checked on a machine that lacks its secrets, so only `open` reads a file.
    pub(super) fn secret(&mut self, key: &str) -> Result<Option<String>> {
        let secret = self.ask("secret", key, |options| options.secret(key))?;
        match self.purpose {
            Purpose::Describe => Ok(secret.map(|_| "<hidden>".to_owned())),
            Purpose::Open => secret.as_ref().map(Secret::reveal).transpose(),
        }
    }

    /// Keeps the first error for [`finish`](Self::finish).
    pub(super) fn fail(&mut self, error: Error) {
        self.is_used = true;
        if self.options.is_ok() {
            self.options = Err(error);
        }
    }

    pub(super) fn finish(&mut self) -> Result<Map<String, Value>> {
        self.is_used = true;
        let mut shown = self.options.as_ref().map_err(Error::clone)?.finish()?;
        shown.extend(self.defaults.clone());
        Ok(shown)
    }

    pub(super) fn error(&self, key: &str, problem: &str) -> Error {
        self.settings.options().map_or_else(|error| error, |options| options.error(key, problem))
    }

    /// Null for no text. The pointer is valid for as long as the reader, as are those below.
    pub(super) fn keep_text(
        &mut self,
        key: &str,
        text: Option<impl Into<Vec<u8>>>,
    ) -> Result<*const c_char> {
        let Some(text) = text else { return Ok(ptr::null()) };
        // C would take the text to end there. The message quotes none of it, as it may be a secret.
        let text = CString::new(text).map_err(|_| self.error(key, "has a zero byte; remove it"))?;
        Ok(self.texts.push_mut(text).as_ptr())
    }

    pub(super) fn keep_list(
        &mut self,
        key: &str,
        texts: impl Iterator<Item = Vec<u8>>,
    ) -> Result<*const *const c_char> {
        let list = texts.map(Some).chain([None]).map(|text| self.keep_text(key, text));
        let list = list.collect::<Result<_>>()?;
        Ok(self.lists.push_mut(list).as_ptr())
    }

    pub(super) fn keep_status(&mut self, error: &Error) -> Status {
        let code = match error.kind() {
            ErrorKind::Config => abi::STATUS_CONFIG,
            _ => abi::STATUS_INTERNAL,
        };
        let message = self.messages.push_mut(error.to_string());
        Status { code, flags: 0, message: Bytes::new(message.as_bytes()) }
    }
}
