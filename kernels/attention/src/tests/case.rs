//! A random call, and its answer in f64 by the definition.

use fastrand::Rng;

use crate::{Address, Page, Shape, call::Call, kernel::Kernel};

pub(super) struct Case {
    pub(super) shape: Shape,
    pub(super) queries: Vec<f32>,
    pub(super) tables: Vec<Vec<Address>>,
    /// Keys and values, each after one spare byte so that they are not aligned.
    pages: Vec<[Vec<u8>; 2]>,
}

impl Case {
    /// Shuffled rows of pages of many sizes. Every row that has no token is NaN.
    pub(super) fn new(rng: &mut Rng, shape: Shape, contexts: &[usize]) -> Self {
        let (mut pages, mut free) = (Vec::new(), Vec::new());
        while free.len() < contexts.iter().sum::<usize>() + 5 {
            let rows = rng.choice([0, 1, 3, 16, 16, 16, 37, 256]).unwrap();
            free.extend((0..rows).map(|row| Address::new(pages.len(), row).unwrap()));
            let bytes = vec![0xff; 1 + rows * shape.kv_heads * shape.head_dim * shape.dtype.size()];
            pages.push([bytes.clone(), bytes]);
        }
        rng.shuffle(&mut free);
        let tables: Vec<_> = contexts.iter().map(|len| free.split_off(free.len() - len)).collect();
        let len = contexts.len() * shape.sequence * shape.heads * shape.head_dim;
        let queries = (0..len).map(|_| rng.f32() * 8.0 - 4.0).collect();
        let mut case = Self { shape, queries, tables, pages };
        for address in case.tables.concat() {
            case.write(address, |_| rng.f32() * 2.0 - 1.0);
        }
        case
    }

    /// Sets a token's numbers, from a function that is told 0 for a key and 1 for a value.
    pub(super) fn write(&mut self, address: Address, mut number: impl FnMut(usize) -> f32) {
        for side in 0..2 {
            for kv_head in 0..self.shape.kv_heads {
                let numbers: Vec<_> = (0..self.shape.head_dim).map(|_| number(side)).collect();
                let row = self.row(address, kv_head);
                let bytes = &mut self.pages[address.page()][side][row];
                self.shape.dtype.encode(&numbers, bytes).unwrap();
            }
        }
    }

    fn row(&self, address: Address, kv_head: usize) -> std::ops::Range<usize> {
        let head = (self.pages[address.page()][0].len() - 1) / self.shape.kv_heads;
        let len = self.shape.head_dim * self.shape.dtype.size();
        let start = 1 + kv_head * head + address.row() * len;
        start..start + len
    }

    fn read(&self, address: Address, side: usize, kv_head: usize) -> impl Iterator<Item = f64> {
        let (dtype, bytes) = (self.shape.dtype, &self.pages[address.page()][side]);
        bytes[self.row(address, kv_head)].chunks(dtype.size()).map(move |x| dtype.decode(x).into())
    }

    pub(super) fn run(&self, kernel: &dyn Kernel) -> Vec<f32> {
        let pages = self.pages.iter().map(|[k, v]| Page { keys: &k[1..], values: &v[1..] });
        let pages: Vec<_> = pages.collect();
        let tables: Vec<_> = self.tables.iter().map(Vec::as_slice).collect();
        let mut out = vec![1e9; self.queries.len()];
        let call = Call::new(&self.shape, &self.queries, &pages, &tables, &out).unwrap();
        kernel.attend(&call, &mut out);
        out
    }

    fn expected(&self) -> Vec<f64> {
        let Shape { sequence, heads, kv_heads, head_dim, scale, .. } = self.shape;
        let mut all = Vec::new();
        for (at, query) in self.queries.chunks(head_dim).enumerate() {
            let (table, token) = (&self.tables[at / heads / sequence], at / heads % sequence);
            let seen = &table[..table.len() - (sequence - 1 - token)];
            let kv_head = at % heads * kv_heads / heads;
            let score = |&address: &Address| {
                let products = self.read(address, 0, kv_head).zip(query);
                products.map(|(k, &q)| k * f64::from(q)).sum::<f64>() * f64::from(scale)
            };
            let scores: Vec<_> = seen.iter().map(score).collect();
            let max = scores.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 = scores.iter().map(|score| (score - max).exp()).sum();
            let mut out = vec![0.0; head_dim];
            for (&address, score) in seen.iter().zip(scores) {
                let weight = (score - max).exp() / total;
                out.iter_mut()
                    .zip(self.read(address, 1, kv_head))
                    .for_each(|(o, v)| *o += weight * v);
            }
            all.extend(out);
        }
        all
    }

    /// Holds every kernel to the f64 answer, NaN for NaN, and returns that.
    pub(super) fn check(&self, tolerance: f64) -> Vec<f64> {
        let expected = self.expected();
        for (index, kernel) in super::kernels().iter().enumerate() {
            for (at, (got, want)) in self.run(&**kernel).into_iter().zip(&expected).enumerate() {
                assert!(
                    (f64::from(got) - want).abs() <= tolerance || (got.is_nan() && want.is_nan()),
                    "kernel {index} ({}) gave {got} for {want} at {at}: {:?}, contexts {:?}",
                    kernel.name(),
                    self.shape,
                    self.tables.iter().map(Vec::len).collect::<Vec<_>>()
                );
            }
        }
        expected
    }
}
