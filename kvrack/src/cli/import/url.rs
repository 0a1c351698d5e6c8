//! A remote's URL in parts, with its secrets set apart however badly they are escaped.

use std::net::Ipv6Addr;

use kvrack_backend::Result;

use super::setting::Setting;

/// A cluster's user is repeated for each of its hosts, so a config grows as the square of this.
const MAX_BYTES: usize = 4 << 10;

pub(super) struct Url<'a> {
    pub(super) setting: &'a Setting,
    pub(super) scheme: String,
    /// `user:password`.
    pub(super) login: Option<&'a str>,
    /// One or more, with commas between them, each perhaps with a port.
    pub(super) hosts: &'a str,
    /// Empty, or from its first slash on.
    pub(super) path: &'a str,
    query: &'a str,
}

impl<'a> Url<'a> {
    /// Splits `text`, which is the value of `setting`.
    pub(super) fn parse(setting: &'a Setting, text: &'a str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(setting.mistake("is over the limit of 4 KiB for a URL; shorten it"));
        }
        let is_scheme = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let (scheme, rest) = (text.split_once("://").filter(|(scheme, _)| is_scheme(scheme)))
            .ok_or_else(|| setting.mistake("is not a URL; write one such as redis://host:6379"))?;
        if rest.contains("://") {
            let fix = "write the scheme and the login once, as in redis-cluster://a:6379,b:6379";
            return Err(setting.mistake(format_args!("has a second ://; {fix}")));
        }
        let scheme = scheme.to_lowercase();
        // An @ in a file's path or in a bucket's prefix ends no login.
        let has_login = match (scheme.as_str(), rest.split_once('/')) {
            ("fs", _) | ("unix", Some(("", _))) => false,
            ("s3", Some((host, _))) if is_host(host) => false,
            ("s3", Some((_, path))) if path.contains('@') && rest.matches('@').count() > 1 => {
                let fix = "remove the login, since the keys come from the AWS variables";
                return Err(setting.mistake(format_args!("has a login and a second @; {fix}")));
            }
            _ => true,
        };
        let (login, rest) = match rest.rsplit_once('@').filter(|_| has_login) {
            Some((login, _)) if login.contains(['?', '#']) => {
                return Err(
                    setting.mistake("has a ? or # before an @; percent-encode the password")
                );
            }
            Some((login, rest)) => (Some(login), rest),
            None => (None, rest),
        };
        let (place, query) = rest.split_once(['?', '#']).unwrap_or((rest, ""));
        let place = setting.literal(place)?;
        let (hosts, path) = place.split_at(place.find('/').unwrap_or(place.len()));
        Ok(Self { setting, scheme, login, hosts, path, query })
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&'a str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// Notes it if the query has more than these parameters.
    pub(super) fn uses_only(&self, names: &[&str]) {
        let is_used = |pair: &str| pair.split_once('=').is_some_and(|it| names.contains(&it.0));
        if !self.query.split_terminator('&').all(is_used) {
            self.setting.note("not all that follows its ? is carried over; see the tier's options");
        }
    }
}

/// A name or an address, perhaps with a port.
pub(super) fn is_host(text: &str) -> bool {
    let name = match text.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => text,
    };
    match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c)),
    }
}
