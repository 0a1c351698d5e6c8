//! The command: opens the cache, and serves a terminal or a program.

mod console;
mod json_lines;
mod outbox;
mod terminal;

use std::{
    env, io::stdout, num::NonZeroUsize, path::PathBuf, process::ExitCode, sync::mpsc, thread,
};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use kvrack::{Config, radix::Dtype};
use kvrack_chat::{Options, Service};
use tokio::{runtime::Runtime, sync::oneshot, task};

use crate::console::{GRACE, Signals};

/// Chats with a model on the CPU. What it has read stays cached, across restarts too.
#[derive(Parser)]
struct Arguments {
    /// A folder, or OWNER/MODEL[@REVISION] on the Hugging Face hub. With --json, give any number
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: Vec<String>,
    /// Serve requests as lines of JSON on standard input and output
    #[arg(long)]
    json: bool,
    /// Only download the models, and print their folders
    #[arg(long, conflicts_with = "json")]
    fetch: bool,
    /// The cache's folder [default: kvrack-chat in the user's cache folder]
    #[arg(long)]
    cache: Option<PathBuf>,
    /// The cache's size
    #[arg(long, default_value = "4GiB")]
    capacity: String,
    /// How keys and values are stored
    #[arg(long, default_value = "f32")]
    kv: Kv,
    /// How many requests run at once
    #[arg(long, default_value = "2")]
    workers: NonZeroUsize,
    /// How many more may wait
    #[arg(long, default_value = "32")]
    queue: NonZeroUsize,
    /// How many models may be in memory at once
    #[arg(long, default_value = "2")]
    loaded_models: NonZeroUsize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kv {
    F32,
    Bf16,
    F16,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let result = Runtime::new().map_err(Into::into).and_then(|tokio| {
        let result = run(arguments, &tokio);
        // A write that was given up still has its thread.
        tokio.shutdown_background();
        result
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    // Standard error may be the stream that nobody reads.
    let (printed, wait) = mpsc::channel();
    thread::spawn(move || {
        eprintln!("error: {error:#}");
        printed.send(())
    });
    let _ = wait.recv_timeout(GRACE);
    ExitCode::FAILURE
}

fn run(arguments: Arguments, tokio: &Runtime) -> Result<()> {
    let Arguments { model: models, workers, queue, loaded_models, .. } = arguments;
    if arguments.fetch {
        return tokio.block_on(fetch(models));
    }
    let caches = env::var_os("XDG_CACHE_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = arguments.cache.or_else(|| Some(caches?.join("kvrack-chat")));
    let folder = folder.context("there is no home folder; give --cache")?;
    let path = |name| folder.join(name).into_os_string().into_string().ok();
    let (state, pages) = path("state").zip(path("pages")).context("--cache must be UTF-8")?;
    let config = Config::from_value(serde_json::json!({
        "state_dir": state,
        "tiers": [{"type": "mmap", "capacity": arguments.capacity, "options": {"path": pages}}],
    }))?;
    let manager = tokio.block_on(kvrack::builder(config).open())?;

    let dtype = match arguments.kv {
        Kv::F32 => Dtype::F32,
        Kv::Bf16 => Dtype::Bf16,
        Kv::F16 => Dtype::F16,
    };
    let options = Options { models, loaded_models, workers, queue, dtype };
    let service = Service::start(options, manager.clone(), tokio.handle().clone())?;
    let served = match arguments.json {
        true => tokio.block_on(json_lines::serve(&service)),
        false => tokio.block_on(terminal::chat(&service)),
    };
    drop(service);
    tokio.block_on(manager.close())?;
    served
}

/// A signal lets the download remove its unfinished file.
async fn fetch(models: Vec<String>) -> Result<()> {
    let mut signals = Signals::new()?;
    for model in models {
        let (wanted, interest) = oneshot::channel::<()>();
        let locate = move || kvrack_chat::locate(&model, &|| wanted.is_closed());
        let mut located = task::spawn_blocking(locate);
        let folder = tokio::select! {
            folder = &mut located => folder,
            () = signals.wait() => {
                drop(interest);
                located.await
            }
        };
        signals.write(stdout(), format!("{}\n", folder??.display())).await?;
    }
    Ok(())
}
