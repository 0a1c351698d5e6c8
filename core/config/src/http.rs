//! The address at which a server answers HTTP.

use std::net::{Ipv4Addr, SocketAddr};

use kvrack_backend::{Error, Result};

/// Reads `server.http`, or the flag that overrides it. `None` is off.
///
/// Names are not resolved, so that no resolver decides who can reach the port.
pub fn http_address(text: &str) -> Result<Option<SocketAddr>> {
    let lower = text.trim().to_lowercase();
    if ["off", "false", "no"].contains(&&*lower) {
        return Ok(None);
    }
    let address = lower.strip_prefix("http://").unwrap_or(&lower).trim_end_matches('/');
    let parsed = match address.strip_prefix("localhost:").unwrap_or(address).parse() {
        Ok(port) => Ok(SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port)),
        Err(_) => address.parse(),
    };
    parsed.map(Some).map_err(|_| {
        Error::config(
            "is not an IP address with a port; write 127.0.0.1:9470 for this host alone, \
             0.0.0.0:9470 for any host, or off",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_says_so_reaches_beyond_loopback() {
        let read = |text| http_address(text).map(|address| address.map(|it| it.to_string()));
        for text in ["9470", " 127.0.0.1:9470", "LocalHost:9470", "http://localhost:9470/"] {
            assert_eq!(read(text), Ok(Some("127.0.0.1:9470".into())), "{text}");
        }
        for text in ["0.0.0.0:0", "[::1]:9470"] {
            assert_eq!(read(text), Ok(Some(text.into())));
        }
        assert_eq!(read("Off"), Ok(None));
        for text in ["", "true", ":9470", "65536", "127.0.0.1", "node:9470", "https://[::1]:1"] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
