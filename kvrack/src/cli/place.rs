//! The arguments that say which config, or which server, is meant.

use std::path::PathBuf;

use kvrack_backend::Result;
use kvrack_manager::Config;

#[derive(Clone, clap::Args)]
pub(super) struct ConfigFile {
    /// The config, in YAML or TOML [default: $KVRACK_CONFIG, or else the default config]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigFile {
    pub(super) fn load(&self) -> Result<Config> {
        Config::load(self.config.as_deref())
    }
}

#[derive(Clone, clap::Args)]
pub(super) struct Place {
    #[command(flatten)]
    file: ConfigFile,
    /// The server's socket [default: the config's server.socket]
    #[arg(long, short, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Place {
    /// With `--socket` no config is read, so it works where there is none.
    pub(super) fn socket(self) -> Result<PathBuf> {
        match self.socket {
            Some(socket) => Ok(socket),
            None => Ok(self.file.load()?.server.socket),
        }
    }

    pub(super) fn names_socket(&self) -> bool {
        self.socket.is_some()
    }

    pub(super) fn config(self) -> Result<Config> {
        let mut config = self.file.load()?;
        config.server.socket = self.socket.unwrap_or(config.server.socket);
        Ok(config)
    }
}
