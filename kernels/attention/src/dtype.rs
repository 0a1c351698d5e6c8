//! The formats that keys and values are stored in.

use crate::Error;
use crate::error::ensure;

/// How the numbers of a page are stored, little-endian. Sums are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// The upper half of an f32.
    Bf16,
    /// IEEE half precision. What is beyond 65,504 becomes infinite.
    F16,
}

impl Dtype {
    /// Bytes of one number.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }

    /// `f32`, `bf16` or `f16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }

    /// Stores `numbers` in `bytes`, rounding to the nearest, and ties to even.
    ///
    /// # Errors
    /// If `bytes` is not exactly as long as they need.
    pub fn encode(self, numbers: &[f32], bytes: &mut [u8]) -> Result<(), Error> {
        ensure!(
            bytes.len() == numbers.len() * self.size(),
            "{} numbers take {} bytes as {}, not {}",
            numbers.len(),
            numbers.len() * self.size(),
            self.name(),
            bytes.len()
        );
        match self {
            Self::F32 => fill(numbers, bytes, f32::to_le_bytes),
            Self::Bf16 => fill(numbers, bytes, |x| to_bf16(x).to_le_bytes()),
            Self::F16 => fill(numbers, bytes, |x| to_f16(x).to_le_bytes()),
        }
        Ok(())
    }

    /// The number that `bytes` begins with.
    #[inline(always)]
    pub(crate) fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::Bf16 => f32::from_bits(u32::from(u16::from_le_bytes([bytes[0], bytes[1]])) << 16),
            Self::F16 => from_f16(u16::from_le_bytes([bytes[0], bytes[1]])),
        }
    }
}

fn fill<const N: usize>(numbers: &[f32], bytes: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    for (slot, &number) in bytes.as_chunks_mut().0.iter_mut().zip(numbers) {
        *slot = encode(number);
    }
}

/// `bits >> by`, rounded to the nearest, and ties to even.
fn shift_rounding(bits: u32, by: u32) -> u32 {
    (bits + (1 << (by - 1)) - 1 + ((bits >> by) & 1)) >> by
}

fn to_bf16(x: f32) -> u16 {
    if x.is_nan() { 0x7fc0 } else { shift_rounding(x.to_bits(), 16) as u16 }
}

/// The smallest f16 above zero.
const F16_STEP: f32 = 1.0 / (1 << 24) as f32;
/// The difference of the two formats' exponent biases, in an f32's place.
const F16_REBIAS: u32 = (127 - 15) << 23;

fn to_f16(x: f32) -> u16 {
    let size = x.abs();
    let bits = if x.is_nan() {
        0x7e00
    } else if size < 1024.0 * F16_STEP {
        (size / F16_STEP).round_ties_even() as u32
    } else {
        shift_rounding(size.to_bits() - F16_REBIAS, 13).min(0x7c00)
    };
    ((x.to_bits() >> 16) & 0x8000 | bits) as u16
}

#[inline(always)]
fn from_f16(bits: u16) -> f32 {
    let size = u32::from(bits & 0x7fff);
    let widened = match size {
        ..0x400 => (size as f32 * F16_STEP).to_bits(),
        0x400..0x7c00 => (size << 13) + F16_REBIAS,
        _ => size << 13 | 0x7f80_0000,
    };
    f32::from_bits(u32::from(bits & 0x8000) << 16 | widened)
}
