//! The command: opens the cache, and serves a terminal or a program.

mod json_lines;
mod terminal;

use std::{env, num::NonZeroUsize, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use kvrack::{Config, radix::Dtype};
use kvrack_chat::{Options, Service};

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
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(arguments: Arguments) -> Result<()> {
    let Arguments { model: models, workers, queue, loaded_models, .. } = arguments;
    if arguments.fetch {
        for model in models {
            println!("{}", kvrack_chat::locate(&model)?.display());
        }
        return Ok(());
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
    let tokio = tokio::runtime::Runtime::new()?;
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

/// The lines of standard input. A thread reads them, since such a read cannot be cancelled.
fn input_lines() -> tokio::sync::mpsc::Receiver<Vec<u8>> {
    use std::io::BufRead;
    let (sender, lines) = tokio::sync::mpsc::channel(1);
    std::thread::spawn(move || {
        let lines = std::io::stdin().lock().split(b'\n').map_while(Result::ok);
        let mut lines = lines.filter(|line| !line.trim_ascii().is_empty());
        lines.try_for_each(|line| sender.blocking_send(line))
    });
    lines
}
