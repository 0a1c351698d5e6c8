//! The socket's file: who may reach it, and which server owns it.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    time::Duration,
};

use kvrack_backend::{Error, Result};
use kvrack_manager::config::ServerConfig;
use rustix::{
    fs::{Mode, OFlags},
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};
use tokio::{
    net::{UnixListener, UnixStream},
    time::{Instant, sleep, timeout},
};

use crate::{
    client::ask_to_give_way,
    http::Http,
    socket_path::{check_path, is_absent, unusable},
};

/// Long enough for an earlier server to flush and end.
const HANDOVER: Duration = Duration::from_secs(60);
pub(crate) const POLL: Duration = Duration::from_millis(10);

/// The sole right to listen at a path, and the HTTP port if the config has one. A server takes it
/// before it opens its tiers.
pub struct Socket {
    path: PathBuf,
    pub(crate) group: Option<u32>,
    pub(crate) is_for_engine: bool,
    /// It drops before the lock, so the next server finds the port free.
    pub(crate) http: Option<Http>,
    pub(crate) lock: File,
}

impl Socket {
    /// Replaces a stale socket, and a server that an engine has started. It refuses any other live
    /// one, and waits for a server that is starting or closing there to do so.
    pub async fn claim(config: &ServerConfig) -> Result<Self> {
        let (path, group) = (&config.socket, prepare(config)?);
        // Meanwhile no engine starts a server in place of the one that gives way.
        let _turn = timeout(HANDOVER, StartTurn::take(path)).await.map_err(|_| busy(path))??;
        if ask_to_give_way(path).await.is_ok() {
            tracing::info!("waiting for the server that an engine has started to flush and exit");
            let has_left = async {
                while check_vacant(path).await.is_err() {
                    sleep(POLL).await;
                }
            };
            timeout(HANDOVER, has_left).await.map_err(|_| busy(path))?;
        }
        Self::lock(config, group, false).await
    }

    /// As [`claim`](Self::claim), for a server that an engine starts. It replaces no live server.
    pub async fn claim_for_engine(config: &ServerConfig) -> Result<Self> {
        Self::lock(config, prepare(config)?, true).await
    }

    async fn lock(config: &ServerConfig, group: Option<u32>, is_for_engine: bool) -> Result<Self> {
        let path = &config.socket;
        let lock = open_beside(path, "lock")?;
        let deadline = Instant::now() + HANDOVER;
        loop {
            let is_ours = try_lock(&lock).map_err(|error| unusable(path, error))?;
            check_vacant(path).await?;
            if is_ours {
                let http = match config.http {
                    Some(address) => Some(Http::start(address).await?),
                    None => None,
                };
                return Ok(Self { path: path.clone(), group, is_for_engine, http, lock });
            } else if Instant::now() > deadline {
                return Err(busy(path));
            }
            sleep(POLL).await;
        }
    }

    /// The socket of a server that gives way, by the file through which that has locked it.
    pub(crate) fn inherit(
        config: &ServerConfig,
        lock: File,
        http: Option<Http>,
        is_for_engine: bool,
    ) -> Result<Self> {
        Ok(Self { path: config.socket.clone(), group: prepare(config)?, is_for_engine, http, lock })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// A socket refuses everyone until it listens, so its mode is right for the first to connect.
    pub(crate) fn listen(&self) -> Result<UnixListener> {
        let listen = || -> io::Result<_> {
            self.remove();
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            net::bind(&socket, &SocketAddrUnix::new(&self.path)?)?;
            if let Some(group) = self.group {
                share(&self.path, group, 0o660).inspect_err(|_| self.remove())?;
            }
            net::listen(&socket, 1024)?;
            UnixListener::from_std(socket.into())
        };
        listen().map_err(|error| unusable(&self.path, error))
    }

    pub(crate) fn remove(&self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.file_type().is_socket()) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The sole right to start a server at a socket.
pub(crate) struct StartTurn(File);

impl StartTurn {
    pub(crate) async fn take(socket: &Path) -> Result<Self> {
        let file = open_beside(socket, "start")?;
        while !try_lock(&file).map_err(|error| unusable(socket, error))? {
            sleep(POLL).await;
        }
        Ok(Self(file))
    }
}

impl Drop for StartTurn {
    /// Closing the file would leave the lock to any child that was forked meanwhile.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn busy(path: &Path) -> Error {
    unusable(path, "another server is still starting or closing there")
}

async fn check_vacant(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.file_type().is_socket() => {}
        Ok(_) => return Err(unusable(path, "it exists and is not a socket")),
        Err(_) => return Ok(()),
    }
    match UnixStream::connect(path).await {
        Err(error) if is_absent(&error) => Ok(()),
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(unusable(path, error)),
        _ => Err(Error::config(format!(
            "{}: a server is already running there; replace it with `kvrack serve --take-over`, or choose another server.socket",
            path.display()
        ))),
    }
}

/// Makes the socket's folder, and gives the group that may use it.
pub(crate) fn prepare(config: &ServerConfig) -> Result<Option<u32>> {
    let path = &config.socket;
    check_path(path)?;
    let group = config.socket_group.as_deref().map(group_id).transpose()?;
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
    let missing: Vec<_> =
        folder.ancestors().take_while(|folder| *folder != "" && !folder.exists()).collect();
    let make = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let Some(group) = group else { return Ok(()) };
        missing.iter().try_for_each(|folder| share(folder, group, 0o750))?;
        let found = fs::metadata(folder)?;
        if found.mode() & if found.gid() == group { 0o010 } else { 0o001 } != 0 {
            Ok(())
        } else if holds_only(folder, path)? {
            share(folder, group, 0o750)
        } else {
            let folder = folder.display();
            tracing::warn!(
                "server.socket_group cannot enter {folder}; open it with chgrp and chmod"
            );
            Ok(())
        }
    };
    make().map_err(|error| unusable(path, error))?;
    // Another user may have made the folder first.
    check_path(path).map(|()| group)
}

/// Whether opening `folder` to others shows them nothing but the socket and the files beside it.
fn holds_only(folder: &Path, socket: &Path) -> io::Result<bool> {
    let ours = socket.file_name().unwrap_or_default();
    let is_ours = |path: &Path| path.file_name() == Some(ours) || path.file_stem() == Some(ours);
    Ok(fs::read_dir(folder)?.flatten().all(|entry| is_ours(&entry.path())))
}

fn share(path: &Path, group: u32, mode: u32) -> io::Result<()> {
    chown(path, None, Some(group)).map_err(|error| {
        io::Error::other(format!(
            "it cannot go to socket_group {group}, unless you are in it: {error}"
        ))
    })?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn group_id(group: &str) -> Result<u32> {
    let by_name = || Some(nix::unistd::Group::from_name(group).ok()??.gid.as_raw());
    by_name().or_else(|| group.parse().ok().filter(|id| *id != u32::MAX)).ok_or_else(|| {
        Error::config(format!(
            "server.socket_group: there is no group {group:?}; give a name or a gid"
        ))
    })
}

/// Opens `SOCKET.extension` for the owner alone. Lock files stay, since removing one is a race.
pub(crate) fn open_beside(socket: &Path, extension: &str) -> Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let path = socket.with_added_extension(extension);
    let file = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR);
    file.map(File::from).map_err(|error| unusable(&path, error))
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
