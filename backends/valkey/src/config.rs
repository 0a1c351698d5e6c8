//! A tier's options.

use std::{mem::discriminant, sync::Arc, time::Duration};

use kvrack_backend::{Options, Result, Secret, Settings};
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};
use serde_json::{Map, Value};

use crate::{
    format::{MAX_PIECE, MIN_PIECE, Names},
    login::Login,
};

/// A connection keeps buffers of up to four times its largest value, so this bounds idle memory.
const MAX_CONNECTIONS_TIMES_PIECE: u64 = 16 << 20;

pub(crate) struct Config {
    pub(crate) addresses: Vec<ConnectionAddr>,
    pub(crate) login: Arc<Login>,
    /// `None` believes the server.
    pub(crate) cluster: Option<bool>,
    pub(crate) names: Names,
    pub(crate) expiry: Option<Duration>,
    pub(crate) piece_size: usize,
    pub(crate) connections: usize,
    pub(crate) shown: Map<String, Value>,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let mut options = settings.options()?;
        let urls = options.urls("url")?;
        let modes = [("auto", None), ("true", Some(true)), ("false", Some(false))];
        let cluster = options.choice("cluster", &modes)?;
        let (username, password) = (options.text("username")?, options.secret("password")?);
        let ca_file = options.path("ca_file")?;
        let (cert_file, key_file) = (options.path("cert_file")?, options.path("key_file")?);
        let prefix = options.text("prefix")?.unwrap_or("kvrack:".into());
        let expiry = Some(options.duration("expiry", Duration::ZERO)?).filter(|t| !t.is_zero());
        let piece_size = options.size("piece_size")?.unwrap_or(1 << 20);
        let connections = options.integer("connections", 4, 1..=64)?;
        let mut shown = options.finish()?;
        shown.insert("prefix".into(), prefix.clone().into());
        shown.insert("piece_size".into(), kvrack_backend::show_size(piece_size).into());

        let (addresses, mut login) = read_urls(&options, &urls)?;
        let refuse = |is_wrong: bool, key: &str, problem: &str| match is_wrong {
            true => Err(options.error(key, problem)),
            false => Ok(()),
        };
        let twice = "is given in the url too; keep one";
        refuse(username.is_some() && login.username().is_some(), "username", twice)?;
        refuse(password.is_some() && login.password().is_some(), "password", twice)?;
        if let Some(username) = username {
            login = login.set_username(username);
        }
        refuse(
            login.username().is_some() && login.password().is_none() && password.is_none(),
            "password",
            "a user needs one; set password or password_file",
        )?;
        for (key, file) in
            [("ca_file", &ca_file), ("cert_file", &cert_file), ("key_file", &key_file)]
        {
            refuse(
                file.is_some() && !is_tls(&addresses),
                key,
                "it is only for TLS; remove it, or start the url with rediss://",
            )?;
        }
        refuse(
            cert_file.is_some() != key_file.is_some(),
            if cert_file.is_some() { "key_file" } else { "cert_file" },
            "it is missing; a client certificate needs both cert_file and key_file",
        )?;
        refuse(
            expiry.is_some_and(|expiry| expiry < Duration::from_secs(1)),
            "expiry",
            "it is too short; give at least 1s, or 0s for none",
        )?;
        refuse(
            !(MIN_PIECE as u64..=MAX_PIECE as u64).contains(&piece_size),
            "piece_size",
            "give a size from 64KiB to 4MiB",
        )?;
        refuse(
            connections * piece_size > MAX_CONNECTIONS_TIMES_PIECE,
            "connections",
            "connections times piece_size is over the limit of 16MiB; lower one of them",
        )?;
        let names = Names::under(&prefix).map_err(|error| options.error("prefix", error))?;
        let (piece_size, connections) = (piece_size as usize, connections as usize);
        let certificate = cert_file.zip(key_file);
        let login = Arc::new(Login { settings: login, password, ca_file, certificate });
        Ok(Self { addresses, login, cluster, names, expiry, piece_size, connections, shown })
    }

    /// Names the servers, the database and the prefix, and no user or password.
    pub(crate) fn store_id(&self) -> String {
        let mut addresses: Vec<_> = self.addresses.iter().map(ToString::to_string).collect();
        addresses.sort();
        format!(
            "valkey://{}/{}/{}",
            addresses.join(","),
            self.login.settings.db(),
            self.names.other("")
        )
    }
}

fn is_tls(addresses: &[ConnectionAddr]) -> bool {
    matches!(addresses, [ConnectionAddr::TcpTls { .. }, ..])
}

/// The servers, and the user, password and database that they have in common.
fn read_urls(
    options: &Options,
    urls: &[String],
) -> Result<(Vec<ConnectionAddr>, RedisConnectionInfo)> {
    let parse = |url: &String| {
        // With a bare `?` or `#` in a password, the start of it would pass for the host and port.
        let is_plain = url.contains("unix://") || !url.contains(['?', '#']);
        // The parser's own error may quote the URL.
        url.as_str().into_connection_info().ok().filter(|_| is_plain).ok_or_else(|| {
            let url = Secret::hide_in_url(url);
            let forms = "redis://[user:password@]host[:port][/database], rediss://... for TLS, or \
                         unix:///path, and percent-encode the password";
            options.error("url", format!("{url:?} is not a server's URL; write {forms}"))
        })
    };
    let servers = urls.iter().map(parse).collect::<Result<Vec<_>>>()?;
    let Some(first) = servers.first() else {
        return Err(options.error("url", "it is missing; add one, such as redis://127.0.0.1:6379"));
    };
    if servers.iter().any(|server| manner(server) != manner(first)) {
        return Err(options.error("url", "give each the same scheme, user, password and database"));
    }
    let addresses = servers.iter().map(|server| server.addr().clone()).collect();
    Ok((addresses, first.redis_settings().clone()))
}

fn manner(server: &ConnectionInfo) -> impl PartialEq {
    let login = server.redis_settings();
    (discriminant(server.addr()), login.username(), login.password(), login.db())
}
