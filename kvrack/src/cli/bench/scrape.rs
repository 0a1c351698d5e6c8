//! What it costs a busy server to have its metrics scraped every second.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use kvrack_backend::Result;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
    time::interval,
};

use super::harness::{Row, Unit, ensure, paired, timed};

const PERIOD: Duration = Duration::from_secs(1);
const SCRAPES_ALONE: u32 = 20;

/// The scraper is in this process, so its own CPU time counts too. The cost can be far below the
/// noise of the first row, so the second has a scrape by itself.
pub(super) async fn run(
    rounds: u16,
    http: SocketAddr,
    work: impl AsyncFn() -> Result<()>,
) -> Result<[Row; 2]> {
    let scraped = async || {
        let mut scraper = JoinSet::new();
        scraper.spawn(keep_scraping(http));
        let [each, _] = for_a_period(&work).await?;
        ensure(scraper.try_join_next().is_none(), "every scrape to succeed")?;
        scraper.shutdown().await;
        let alone = async {
            for _ in 0..SCRAPES_ALONE {
                scrape(http).await?;
            }
            Ok(())
        };
        Ok([each, timed(alone).await?.1.cpu / f64::from(SCRAPES_ALONE)])
    };
    let [busy, alone] = paired(rounds, scraped, async || for_a_period(&work).await).await?;
    let row =
        |work, baseline, costs| Row::new("paged", work, Unit::Microseconds(1), baseline, costs);
    Ok([
        row("CPU time for a store and load, scraped each second", "not scraped", &busy),
        row("CPU time for a scrape", "1 s of stores and loads", &alone),
    ])
}

/// Repeats the work for a period or a little more. Gives its CPU time for each turn, and each period.
async fn for_a_period(work: &impl AsyncFn() -> Result<()>) -> Result<[f64; 2]> {
    let repeat = async {
        let (start, mut turns) = (Instant::now(), 0.0);
        while start.elapsed() < PERIOD {
            work().await?;
            turns += 1.0;
        }
        Ok(turns)
    };
    let (turns, spent) = timed(repeat).await?;
    Ok([spent.cpu / turns, spent.cpu / spent.wall * PERIOD.as_secs_f64()])
}

/// Scrapes at once and after each period, and ends only if one fails.
async fn keep_scraping(http: SocketAddr) {
    let mut ticks = interval(PERIOD);
    loop {
        ticks.tick().await;
        if scrape(http).await.is_err() {
            return;
        }
    }
}

async fn scrape(http: SocketAddr) -> Result<()> {
    let (mut stream, mut answer) = (TcpStream::connect(http).await?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").await?;
    stream.read_to_string(&mut answer).await?;
    ensure(answer.contains("kvrack_tier_hit_bytes_total"), "metrics")
}
