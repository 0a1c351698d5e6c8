//! The client's and the server's errors as kvrack's, with the fix.

use kvrack_backend::{Error, ErrorKind};
use redis::RedisError;

/// How a server's TLS refuses a client certificate, or the lack of one.
const CLIENT_CERTIFICATE_ALERTS: [&str; 5] = [
    "alert: BadCertificate",
    "alert: Certificate",
    "alert: DecryptError",
    "alert: UnknownCA",
    "alert: UnsupportedCertificate",
];

/// Only a mistake that waiting will not heal is [`Config`](ErrorKind::Config).
pub(crate) fn explain(error: &RedisError) -> Error {
    let (code, detail) = (error.code().unwrap_or_default(), error.detail().unwrap_or_default());
    // A server's answer to a failed login is never shown, since it may quote the password.
    if error.kind() == redis::ErrorKind::AuthenticationFailed || code == "WRONGPASS" {
        return Error::config(
            "the server refuses the user and password; correct options.username and \
             options.password, or remove them if it has none",
        );
    }
    // A refused EXEC gives the reason's code after its own.
    let code = if code == "EXECABORT" && detail.contains("NOPERM") { "NOPERM" } else { code };
    match code {
        "NOAUTH" => Error::config(
            "the server wants a password; set options.password or options.password_file",
        ),
        "NOPERM" => {
            let what = detail.rsplit_once("permissions to ").map_or("do this", |(_, what)| what);
            Error::config(format!(
                "the user has no permission to {what}; grant it with ACL SETUSER, for the keys \
                 under options.prefix"
            ))
        }
        "READONLY" => Error::config(
            "the server is a read-only replica; name its primary in options.url, or give the \
             tier `read_only: true`",
        ),
        "DENIED" => Error::config("the server is in protected mode; give its user a password"),
        "OOM" => Error::new(
            ErrorKind::Full,
            "the server is at its maxmemory; set its maxmemory-policy to allkeys-lru",
        ),
        "WRONGTYPE" => Error::new(ErrorKind::Damaged, "a record's name holds no string"),
        "ERR" if detail.starts_with("unknown command") => {
            let what = detail.split(',').next().unwrap_or(detail);
            Error::config(format!(
                "{what}; use Valkey, or Redis 7 or later, with no command renamed"
            ))
        }
        _ => from_text(&error.to_string()),
    }
}

/// The client gives these no kind of their own.
fn from_text(text: &str) -> Error {
    if text.contains("certificate not valid for name") {
        Error::config(format!(
            "{text}; use a name from the certificate in options.url, and in a cluster as each \
             node's cluster-announce-hostname"
        ))
    } else if text.contains("invalid peer certificate") {
        Error::config(format!(
            "{text}; set options.ca_file to the authority that signed it, and use a host in \
             options.url that it names"
        ))
    } else if CLIENT_CERTIFICATE_ALERTS.iter().any(|alert| text.contains(alert)) {
        Error::config(format!(
            "{text}; the server wants a valid client certificate from an authority that it \
             trusts; set options.cert_file and options.key_file"
        ))
    } else if text.contains("refused to switch database") && !text.contains("loading") {
        Error::config(format!("{text}; check the database and the password in options.url"))
    } else {
        Error::new(ErrorKind::Io, text)
    }
}

pub(crate) fn sentinel() -> Error {
    Error::config(
        "the server is a Sentinel, which holds no data, and kvrack does not ask one for its \
         primary; set options.url to the primary (SENTINEL GET-MASTER-ADDR-BY-NAME gives it), or \
         to a name or proxy that follows it",
    )
}

pub(crate) fn timed_out() -> Error {
    Error::new(ErrorKind::Timeout, "no answer from the server within the tier's timeout")
}
