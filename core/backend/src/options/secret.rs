//! Text that must reach no log, error or status.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::{Error, Result};

pub(super) const HIDDEN: &str = "<hidden>";
const MAX_FILE_LEN: u64 = 64 << 10;

/// A secret from [`Options::secret`](crate::Options::secret). `Debug` does not show it.
#[derive(Clone)]
pub struct Secret(pub(super) Source);

#[derive(Clone)]
pub(super) enum Source {
    Text(String),
    File { option: String, path: PathBuf },
}

impl Secret {
    /// The text. A file is read now, so call this in `open` and not in `describe`: a config may be
    /// checked on a machine that lacks its secrets. The line break at a file's end is left out.
    pub fn reveal(&self) -> Result<String> {
        match &self.0 {
            Source::Text(text) => Ok(text.clone()),
            Source::File { option, path } => read(path).map_err(|error| {
                let path = path.display();
                Error::config(format!(
                    "{option}: {path}: {error}; name a file that holds the secret"
                ))
            }),
        }
    }

    /// `url` without its user, password, query and fragment, however badly they are escaped.
    ///
    /// ```
    /// # use kvrack_backend::Secret;
    /// assert_eq!(Secret::hide_in_url("redis://me:p@s/s@db:1/0"), "redis://<hidden>@db:1/0");
    /// assert_eq!(Secret::hide_in_url("https://db/?token=t0p"), "https://db/?<hidden>");
    /// assert_eq!(Secret::hide_in_url("redis://db?password=t@p"), "redis://<hidden>");
    /// ```
    pub fn hide_in_url(url: &str) -> String {
        let is_scheme = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
        let start = url.find("://").filter(|end| is_scheme(&url[..*end])).map_or(0, |end| end + 3);
        let (scheme, rest) = url.split_at(start);
        let (user, rest) = match rest.rsplit_once('@') {
            // Either the password has a `?` or the query has an `@`, so no part is safe.
            Some((user, _)) if user.contains(['?', '#']) => return format!("{scheme}{HIDDEN}"),
            Some((_, rest)) => (format!("{HIDDEN}@"), rest),
            None => (String::new(), rest),
        };
        match rest.find(['?', '#']) {
            Some(end) => format!("{scheme}{user}{}{HIDDEN}", &rest[..=end]),
            None => format!("{scheme}{user}{rest}"),
        }
    }
}

fn read(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    if File::open(path)?.take(MAX_FILE_LEN + 1).read_to_string(&mut text)? as u64 > MAX_FILE_LEN {
        return Err(io::Error::other("it is over the limit of 64 KiB"));
    }
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        "" => Err(io::Error::other("it is empty")),
        text => Ok(text.to_owned()),
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}
