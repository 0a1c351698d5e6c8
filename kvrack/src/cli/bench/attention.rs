//! Paged attention on shuffled pages, against pages in order and against reading the memory.

use std::{hint::black_box, time::Instant};

use kvrack_attention::{
    Address, Dtype, Page, Shape, attend_using, instruction_set, instruction_sets,
};
use kvrack_backend::{Error, Result};
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use super::{
    args::{Args, MIB},
    harness::{Row, Unit, ensure, paired},
    setup::thread_counts,
};

/// Query heads, KV heads and their size. `scripts/bench-attention.py` has the same.
const MODELS: [(&str, [usize; 3]); 2] = [("SmolLM2", [9, 3, 64]), ("Llama-3-8B", [32, 8, 128])];
/// Query tokens and context.
const PHASES: [(&str, [usize; 2]); 2] = [("decode", [1, 8192]), ("prefill", [2048, 2048])];
const PAGE_TOKENS: usize = 16;
/// As the pool's buffers and mapped files have it.
const ALIGNMENT: usize = 4096;

pub(super) async fn run(args: &Args) -> Result<Vec<Row>> {
    let (mut rows, only) = (Vec::new(), args.only.as_deref().unwrap_or_default());
    // The slower instruction sets stand for older CPUs, and run on one thread.
    let fastest = thread_counts()?.into_iter().map(|threads| (threads, instruction_set()));
    for (threads, set) in fastest.chain(instruction_sets().skip(1).map(|set| (1, set))) {
        let pool = ThreadPoolBuilder::new().num_threads(threads).build().map_err(failed)?;
        for (phase, [sequence, context]) in PHASES {
            for (model, [heads, kv_heads, dim]) in MODELS {
                for dtype in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
                    let format = dtype.name();
                    let name = format!(
                        "{phase} {context}, {model}, {format}, {threads} of the CPUs, {set}"
                    );
                    if name.contains(only) {
                        let shape = Shape::new(sequence, heads, kv_heads, dim, dtype);
                        let work = Work::new(&pool, set, shape, context, args.data)?;
                        rows.extend(work.measure(&name, args.rounds).await?);
                    }
                }
            }
        }
    }
    if rows.is_empty() {
        let example = "decode 8192, SmolLM2, bf16";
        return Err(Error::input(format!(
            "no work has {only:?} in its name; try --only {example:?}"
        )));
    }
    Ok(rows)
}

/// A decode round takes as many layers as fill `--data`, so that it reads RAM and not a cache.
struct Work<'a> {
    pool: &'a ThreadPool,
    instruction_set: &'a str,
    shape: Shape,
    queries: Vec<f32>,
    table: Vec<Address>,
    layers: usize,
    page_bytes: usize,
    in_order: Memory,
    shuffled: Memory,
}

/// Pages, each with its keys and then its values.
struct Memory {
    bytes: Vec<u8>,
    /// Where each begins.
    starts: Vec<usize>,
}

impl<'a> Work<'a> {
    fn new(
        pool: &'a ThreadPool,
        instruction_set: &'a str,
        shape: Shape,
        context: usize,
        data: usize,
    ) -> Result<Self> {
        let page_bytes = 2 * PAGE_TOKENS * shape.kv_heads * shape.head_dim * shape.dtype.size();
        let layer_pages = context / PAGE_TOKENS;
        let layers = if shape.sequence == 1 { (data / layer_pages / page_bytes).max(1) } else { 1 };
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = |len| (0..len).map(|_| rng.f32() * 4.0 - 2.0).collect::<Vec<_>>();
        let queries = random(shape.sequence * shape.heads * shape.head_dim);
        let mut stock = vec![0; MIB];
        shape.dtype.encode(&random(MIB / shape.dtype.size()), &mut stock).map_err(failed)?;
        let [in_order, shuffled] = [false, true].map(|shuffle| {
            let mut bytes = vec![0; layers * layer_pages * page_bytes + ALIGNMENT];
            let first = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
            let pages = 0..layers * layer_pages;
            let mut starts: Vec<_> = pages.map(|page| first + page * page_bytes).collect();
            // Faulted in first, so that both lie in physical memory alike.
            bytes.fill(1);
            if shuffle {
                rng.shuffle(&mut starts);
            }
            for (&start, page) in starts.iter().zip(stock.windows(page_bytes).step_by(1028).cycle())
            {
                bytes[start..][..page_bytes].copy_from_slice(page);
            }
            Memory { bytes, starts }
        });
        let table = (0..context).map(|at| Address::new(at / PAGE_TOKENS, at % PAGE_TOKENS));
        let table = table.collect::<Result<_, _>>().map_err(failed)?;
        Ok(Self {
            pool,
            instruction_set,
            shape,
            queries,
            table,
            layers,
            page_bytes,
            in_order,
            shuffled,
        })
    }

    async fn measure(&self, name: &str, rounds: u16) -> Result<Vec<Row>> {
        let [mut ours, mut theirs] = [(); 2].map(|()| vec![f32::NAN; self.queries.len()]);
        let mut shuffled = async || self.time(|| self.attend(&self.shuffled, &mut ours)).await;
        let in_order = async || self.time(|| self.attend(&self.in_order, &mut theirs)).await;
        let [costs] = paired(rounds, &mut shuffled, in_order).await?;
        let unit = Unit::Microseconds(self.layers);
        let mut rows = vec![Row::new("attention", name, unit, "pages in order", &costs)];
        if self.shape.sequence == 1 {
            let [costs] =
                paired(rounds, shuffled, async || self.time(|| self.read()).await).await?;
            let unit = Unit::Throughput(self.in_order.starts.len() * self.page_bytes);
            rows.push(Row::new("attention", name, unit, "reading the memory", &costs));
        }
        ensure(ours == theirs, "the same output wherever the pages lie").map(|()| rows)
    }

    async fn time(&self, work: impl FnOnce() -> Result<()> + Send) -> Result<[f64; 1]> {
        // Lets Ctrl-C through.
        tokio::task::yield_now().await;
        let start = Instant::now();
        self.pool.install(work).map(|()| [start.elapsed().as_secs_f64()])
    }

    fn attend(&self, memory: &Memory, out: &mut [f32]) -> Result<()> {
        for starts in memory.starts.chunks(memory.starts.len() / self.layers) {
            let page = |&start: &usize| {
                let bytes = &memory.bytes[start..][..self.page_bytes];
                let (keys, values) = bytes.split_at(self.page_bytes / 2);
                Page::new(keys, values)
            };
            let pages: Vec<_> = starts.iter().map(page).collect();
            attend_using(
                self.instruction_set,
                &self.shape,
                &self.queries,
                &pages,
                &[&self.table],
                out,
            )
            .map_err(failed)?;
        }
        Ok(())
    }

    fn read(&self) -> Result<()> {
        let words = self.in_order.bytes[self.in_order.starts[0]..].as_chunks().0;
        let fold =
            |run: &[[u8; 8]]| run.iter().fold(0, |all, word| all ^ u64::from_ne_bytes(*word));
        black_box(words.par_chunks(MIB).map(fold).max());
        Ok(())
    }
}

fn failed(error: impl ToString) -> Error {
    Error::input(error.to_string())
}
