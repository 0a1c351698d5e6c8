//! The 16-bit formats, and the vector exponential.

use super::{case::Case, kernels};
use crate::{
    Dtype, Shape,
    simd::{Simd, portable::Portable},
};

/// Each with the bits of its mantissa, and its infinity.
const FORMATS: [(Dtype, i32, u16); 2] = [(Dtype::Bf16, 7, 0x7f80), (Dtype::F16, 10, 0x7c00)];

fn encode(dtype: Dtype, number: f32) -> u16 {
    let mut bytes = [0; 2];
    dtype.encode(&[number], &mut bytes).unwrap();
    u16::from_le_bytes(bytes)
}

/// What positive `bits` mean by IEEE 754. Infinity comes out as the next power of 2.
fn meaning(bits: u16, mantissa: i32) -> f64 {
    let (exponent, fraction) = (i32::from(bits >> mantissa), bits % (1 << mantissa));
    let whole = fraction + if exponent == 0 { 0 } else { 1 << mantissa };
    let bias = (1 << (14 - mantissa)) - 1;
    f64::from(whole) * 2f64.powi(exponent.max(1) - bias - mantissa)
}

#[test]
fn every_number_rounds_to_the_nearest_and_ties_to_even() {
    for (dtype, mantissa, infinity) in FORMATS {
        for bits in 0..infinity {
            let exact = meaning(bits, mantissa);
            assert_eq!(f64::from(dtype.decode(&bits.to_le_bytes())), exact);
            let tie = exact.midpoint(meaning(bits + 1, mantissa)) as f32;
            let numbers = [exact as f32, tie.next_down(), tie, tie.next_up(), -exact as f32];
            let expected = [bits, bits, bits + bits % 2, bits + 1, bits | 0x8000];
            assert_eq!(numbers.map(|number| encode(dtype, number)), expected, "{dtype:?}");
        }
        assert_eq!([f32::MAX, f32::INFINITY].map(|x| encode(dtype, x)), [infinity; 2]);
        assert_eq!(dtype.decode(&(infinity | 0x8000).to_le_bytes()), f32::NEG_INFINITY);
        for nan in [0x7f80_0001, 0xffff_ffff].map(f32::from_bits) {
            assert!(dtype.decode(&encode(dtype, nan).to_le_bytes()).is_nan());
        }
    }
}

#[test]
fn a_single_token_gives_back_every_f16_exactly() {
    let finite = (0..0x7c00).map(|bits| meaning(bits, 10) as f32);
    let values: Vec<_> = finite.flat_map(|x| [x, -x]).collect();
    let shape = Shape::new(1, 1, 1, 1984, Dtype::F16);
    let mut case = Case::new(&mut fastrand::Rng::with_seed(0), shape, &[1; 32]);
    let mut next = values.iter().copied();
    for address in case.tables.concat() {
        case.write(address, |side| if side == 0 { 0.0 } else { next.next().unwrap() });
    }
    for kernel in kernels() {
        assert!(case.run(&*kernel) == values, "{}", kernel.name());
    }
}

#[test]
fn the_exponential_is_as_exact_as_it_says() {
    for step in 0..=100_000 {
        let x = step as f32 / -1000.0;
        let ratio = f64::from(Portable::<4>.exp2([x; 4])[0]) / f64::from(x).exp2();
        assert!((ratio - 1.0).abs() < 3e-7, "2^{x} is off by {ratio}");
    }
    let edges = Portable::<4>.exp2([-100.5, f32::MIN, f32::NEG_INFINITY, f32::NAN]);
    assert!(edges[..3] == [0.0; 3] && edges[3].is_nan());
}
