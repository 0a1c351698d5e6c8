//! `bench codec`: a tier's encryption and compression, against the bare cipher and compressor.

use std::{cell::RefCell, f32::consts::TAU, fs::File, io::Read, path::Path, time::Instant};

use kvrack_backend::{Buffer, BufferMut, Error, ErrorKind, Found, Record, Result, show_size};
use kvrack_chunk::{Chunk, Codec, Keyring, Meta, Origin, compression::compressor};
use kvrack_memory::{Pool, PoolOptions};
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use zstd_safe::{CCtx, DCtx};

use super::{
    args::{Args, MIB},
    harness::{Costs, Row, Unit, ensure, paired},
    setup::chain_of,
};

/// It protects nothing, so the baseline may use one nonce throughout.
const SECRET: [u8; 32] = [7; 32];
/// A sample is repeated to fill `--data`. This is longer than zstd looks back for a repeat.
const LEAST_SAMPLE: usize = MIB;

thread_local! {
    static ZSTD: RefCell<(CCtx<'static>, DCtx<'static>)> = (compressor(), DCtx::create()).into();
}

pub(super) async fn run(args: &Args) -> Result<Vec<Row>> {
    let sample = match &args.sample {
        Some(path) => read_sample(path, args.data)?,
        None => generated_sample(),
    };
    let mut rows = Vec::new();
    for chunk_bytes in [MIB, 32 * MIB] {
        rows.extend(Work::new(&sample, args.data, chunk_bytes)?.measure(args).await?);
    }
    Ok(rows)
}

pub(super) fn read_sample(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let refuse = |why: String| {
        Error::input(format!("--sample: {why}; give a file with at least 1 MiB of bf16 values"))
    };
    let mut sample = Vec::new();
    let read = File::open(path).and_then(|it| it.take(limit as u64).read_to_end(&mut sample));
    match read.map_err(|error| refuse(error.to_string()))? {
        len if len >= LEAST_SAMPLE && len.is_multiple_of(2) => Ok(sample),
        len => Err(refuse(format!("it has {len} bytes"))),
    }
}

/// Normally distributed bf16 values with a scale for each channel, which compress as real KV does.
fn generated_sample() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut normal = || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos();
    let scales: Vec<f32> = (0..1024).map(|_| (0.7 * normal()).exp()).collect();
    let values = scales.iter().cycle().take(2 * LEAST_SAMPLE).map(|scale| scale * normal());
    values.flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect()
}

/// Chunks in a pool, and a thread for each CPU. A round encodes all the chunks, decodes them and
/// compares the bytes. It gives the seconds of the encoding and of the decoding.
struct Work {
    threads: ThreadPool,
    pool: Pool,
    meta: Meta,
    chunks: Vec<Buffer>,
}

impl Work {
    fn new(sample: &[u8], data: usize, chunk_bytes: usize) -> Result<Self> {
        // The chunks, their high bytes, their records, and the buffers that those are read into.
        let capacity = 4 * data as u64;
        let options = PoolOptions { capacity, preallocate: true, ..PoolOptions::default() };
        let mut work = Self {
            threads: ThreadPoolBuilder::new().build().map_err(failed)?,
            pool: Pool::new(&options, tokio::runtime::Handle::current())?,
            meta: Meta::of(&chain_of(&[1])?, 0, Origin::default(), chunk_bytes),
            chunks: Vec::new(),
        };
        let repeated = sample.repeat(chunk_bytes.div_ceil(sample.len()) + 1);
        for start in (0..data).step_by(chunk_bytes) {
            let chunk = work.copy(&repeated[start % sample.len()..][..chunk_bytes])?;
            work.chunks.push(chunk.seal());
        }
        Ok(work)
    }

    async fn measure(&self, args: &Args) -> Result<Vec<Row>> {
        let (size, threads) = (show_size(self.meta.len as u64), self.threads.current_num_threads());
        let name = |work: &str| format!("{work}, {size} chunks, {threads} of the CPUs");
        let row = |work: &str, baseline, costs: &Costs| {
            Row::new("codec", name(work), Unit::Throughput(args.data), baseline, costs)
        };

        let sealing = Codec::new(Keyring::new([SECRET])?, false, false);
        let ours = async || self.codec_round(&sealing);
        let [seal, open] = paired(args.rounds, ours, async || self.cipher_round(false)).await?;
        let [copied, _] = paired(args.rounds, ours, async || self.cipher_round(true)).await?;
        let mut rows = vec![
            row("seal", "a copy, then ring", &copied),
            row("seal", "ring in place", &seal),
            row("open", "ring in place", &open),
        ];

        let compressing = Codec::new(Keyring::default(), true, false);
        let ours = async || self.codec_round(&compressing);
        let high_bytes = self.high_bytes()?;
        for (baseline, inputs) in [("zstd", &self.chunks), ("zstd, high bytes only", &high_bytes)] {
            let [compress, decompress] =
                paired(args.rounds, ours, async || self.zstd_round(inputs)).await?;
            rows.push(row("compress", baseline, &compress));
            rows.push(row("decompress", baseline, &decompress));
        }
        let stored: usize = self.encode(&compressing)?.0.iter().map(|it| it.payload.len()).sum();
        let (work, whole) = (format!("stored size, {size} chunks"), args.data as f64);
        rows.push(Row::once("codec", work, "bytes", stored as f64, ("no compression", whole)));
        Ok(rows)
    }

    fn codec_round(&self, codec: &Codec) -> Result<[f64; 2]> {
        let (records, encoding) = self.encode(codec)?;
        // As a backend reads a record: into the start of a buffer that is as long as the chunk.
        let (found, _) = self.on_all_cpus(records, |Record { key, header, payload }| {
            let (mut buffer, len) = (self.reserve(self.meta.len)?, payload.len());
            buffer.bytes_mut()?[..len].copy_from_slice(payload.bytes()?);
            Ok((key, Found { header, buffer, len }))
        })?;
        let (decoded, decoding) = self.on_all_cpus(found, |(name, found)| {
            Ok(codec.decode((name, self.meta.key), found, None, None)?.payload.clone())
        })?;
        self.check(decoded, &self.chunks).map(|()| [encoding, decoding])
    }

    /// Each chunk is made anew, since it would remember its checksum from the last round.
    fn encode(&self, codec: &Codec) -> Result<(Vec<Record>, f64)> {
        self.on_all_cpus(self.chunks.clone(), |payload| {
            let buffer = self.reserve(payload.len())?;
            codec.encode(&Chunk::with(self.meta.clone(), payload, None), |_| buffer)
        })
    }

    /// ring seals only in place, and a chunk must stay intact, so it has to be copied first.
    fn cipher_round(&self, times_the_copy: bool) -> Result<[f64; 2]> {
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &SECRET).map_err(failed)?);
        let nonce = || Nonce::assume_unique_for_key([0; 12]);
        let copy = |chunk: Buffer| self.copy(chunk.bytes()?);
        let seal = |mut buffer: BufferMut| {
            let tag = key.seal_in_place_separate_tag(nonce(), Aad::empty(), buffer.bytes_mut()?);
            Ok((buffer, tag.map_err(failed)?))
        };
        let (sealed, sealing) = match times_the_copy {
            true => self.on_all_cpus(self.chunks.clone(), |chunk| seal(copy(chunk)?))?,
            false => self.on_all_cpus(self.on_all_cpus(self.chunks.clone(), copy)?.0, seal)?,
        };
        let (found, _) = self.on_all_cpus(sealed, |(it, tag)| Ok((copy(it.seal())?, tag)))?;
        let (opened, opening) = self.on_all_cpus(found, |(mut buffer, tag)| {
            key.open_in_place_separate_tag(nonce(), Aad::empty(), tag, buffer.bytes_mut()?, 0..)
                .map_err(failed)?;
            Ok(buffer.seal())
        })?;
        self.check(opened, &self.chunks).map(|()| [sealing, opening])
    }

    /// One call for each input, with the codec's settings.
    fn zstd_round(&self, inputs: &[Buffer]) -> Result<[f64; 2]> {
        let refused = |code| failed(zstd_safe::get_error_name(code));
        let (packed, compressing) = self.on_all_cpus(inputs.to_vec(), |input| {
            let mut buffer = self.reserve(input.len())?;
            let (room, bytes) = (buffer.bytes_mut()?, input.bytes()?);
            let len =
                ZSTD.with_borrow_mut(|(zstd, _)| zstd.compress2(room, bytes)).map_err(|_| {
                    Error::input("--sample: zstd cannot shrink it; give a file of real bf16 KV")
                })?;
            Ok((buffer, len))
        })?;
        let (unpacked, decompressing) = self.on_all_cpus(packed, |(packed, len)| {
            let mut buffer = self.reserve(packed.len())?;
            let (room, bytes) = (buffer.bytes_mut()?, &packed.bytes()?[..len]);
            ZSTD.with_borrow_mut(|(_, zstd)| zstd.decompress(room, bytes)).map_err(refused)?;
            Ok(buffer.seal())
        })?;
        self.check(unpacked, inputs).map(|()| [compressing, decompressing])
    }

    /// The byte of each value that has most of its exponent. The codec compresses only those.
    fn high_bytes(&self) -> Result<Vec<Buffer>> {
        let split = self.on_all_cpus(self.chunks.clone(), |chunk| {
            let mut plane = self.reserve(chunk.len() / 2)?;
            let values = chunk.bytes()?.as_chunks::<2>().0;
            plane.bytes_mut()?.iter_mut().zip(values).for_each(|(high, value)| *high = value[1]);
            Ok(plane.seal())
        });
        Ok(split?.0)
    }

    fn check(&self, decoded: Vec<Buffer>, expected: &[Buffer]) -> Result<()> {
        ensure(decoded.len() == expected.len(), "every chunk to be decoded")?;
        let compare = |(decoded, expected): (Buffer, &Buffer)| {
            ensure(decoded.bytes()? == expected.bytes()?, "the encoded bytes")
        };
        self.on_all_cpus(decoded.into_iter().zip(expected).collect(), compare).map(drop)
    }

    /// The results in order, and the seconds that they took.
    fn on_all_cpus<T: Send, U: Send>(
        &self,
        items: Vec<T>,
        work: impl Fn(T) -> Result<U> + Send + Sync,
    ) -> Result<(Vec<U>, f64)> {
        let (items, start) = (items.into_par_iter().with_max_len(1), Instant::now());
        let results = self.threads.install(|| items.map(work).collect::<Result<_>>())?;
        Ok((results, start.elapsed().as_secs_f64()))
    }

    fn copy(&self, bytes: &[u8]) -> Result<BufferMut> {
        let mut buffer = self.reserve(bytes.len())?;
        buffer.bytes_mut()?.copy_from_slice(bytes);
        Ok(buffer)
    }

    fn reserve(&self, len: usize) -> Result<BufferMut> {
        self.pool.reserve(len).map_err(|_| Error::new(ErrorKind::Full, "the pool is full"))
    }
}

fn failed(error: impl ToString) -> Error {
    Error::new(ErrorKind::Internal, format!("the benchmark failed: {}", error.to_string()))
}
