//! `writer FOLDER CAPACITY FIRST END` stores those prompts and loads them again. After every few
//! it flushes, and prints the number of the last.

use std::{env, error::Error, path::Path};

use kvrack_tests::prompts;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = env::args().skip(1).collect();
    let [folder, capacity, first, end] = &args[..] else {
        return Err("give four arguments".into());
    };
    let manager = prompts::open(Path::new(folder), capacity).await?;
    for prompt in first.parse()?..end.parse()? {
        prompts::store(&manager, prompt).await?;
        prompts::load(&manager, prompt.saturating_sub(7)).await?;
        if prompt % 5 == 4 {
            manager.flush().await?;
            println!("{prompt}");
        }
    }
    Ok(manager.close().await?)
}
