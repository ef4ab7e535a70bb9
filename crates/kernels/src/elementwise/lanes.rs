//! Arithmetic on blocks of elements, in the three forms that elements take while they are computed.

use tremula_base::{Binary, Compare, DType, Scalar, Unary, bf16, f16, tiny};

use crate::copy::{Plane, convert_block, copy_words};
use crate::isa::Isa;

/// The most elements in a block.
pub(super) const BLOCK: usize = 512;

/// The form that elements are computed in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// `f32`: floats up to that size, tiny types, and Booleans as 0 or 1.
    Single,
    /// `f64`
    Double,
    /// `i64`: all integers, with `u64` keeping its bits.
    Whole,
}

impl Form {
    #[inline(always)]
    pub(super) fn of(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::Double,
            _ if dtype.is_int() => Self::Whole,
            _ => Self::Single,
        }
    }

    /// Whether elements of `dtype` are stored as they are computed.
    #[inline(always)]
    pub(super) fn is_native(dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::F64 | DType::I64 | DType::U64)
    }
}

/// Applies `$action!` to the stored type, the computed type, and conversions between them.
macro_rules! for_stored_type {
    ($dtype:expr, $action:ident, words: $words:expr) => {
        match $dtype {
            DType::F32 => $words,
            DType::F64 | DType::I64 | DType::U64 => $action!(u64, u64, |x| x, |x| x),
            DType::Bool => {
                $action!(u8, f32, |x| f32::from(u8::from(x != 0)), |x| u8::from(x != 0.0))
            }
            DType::F16 => $action!(f16, f32, f16::to_f32, f16::from_f32),
            DType::BF16 => $action!(bf16, f32, bf16::to_f32, bf16::from_f32),
            DType::I8 => $action!(i8, i64, i64::from, |x| x as i8),
            DType::I16 => $action!(i16, i64, i64::from, |x| x as i16),
            DType::I32 => $action!(i32, i64, i64::from, |x| x as i32),
            DType::U8 => $action!(u8, i64, i64::from, |x| x as u8),
            DType::U16 => $action!(u16, i64, i64::from, |x| x as u16),
            DType::U32 => $action!(u32, i64, i64::from, |x| x as u32),
            other => {
                $action!(
                    u8,
                    f32,
                    |x| tiny::decode(other, x).to_f64() as f32,
                    |x: f32| tiny::encode(other, x.into())
                )
            }
        }
    };
}

/// Converts a block of stored elements to their computed form. Both planes must be valid for it.
#[inline(always)]
pub(super) unsafe fn load<I: Isa>(
    isa: I,
    dtype: DType,
    from: Plane,
    to: Plane,
    size: (usize, usize),
) {
    macro_rules! widen {
        ($stored:ty, $computed:ty, $widen:expr, $narrow:expr) => {
            convert_block::<$stored, $computed>(from, to, size, $widen)
        };
    }
    // SAFETY: the caller vouches for the planes.
    unsafe {
        if dtype == DType::F16 && from.strides[1] == 1 {
            for row in 0..size.0 {
                let stored = std::slice::from_raw_parts(from.at::<f16>(row, 0), size.1);
                isa.widen_halves(stored, std::slice::from_raw_parts_mut(to.at(row, 0), size.1));
            }
        } else {
            for_stored_type!(dtype, widen, words: copy_words(isa, from, to, size));
        }
    }
}

/// The inverse of [`load`], with the same contract.
#[inline(always)]
pub(super) unsafe fn store<I: Isa>(
    isa: I,
    dtype: DType,
    from: Plane,
    to: Plane,
    size: (usize, usize),
) {
    macro_rules! narrow {
        ($stored:ty, $computed:ty, $widen:expr, $narrow:expr) => {
            convert_block::<$computed, $stored>(from, to, size, $narrow)
        };
    }
    // SAFETY: the caller vouches for the planes.
    unsafe {
        if dtype == DType::F16 && to.strides[1] == 1 {
            for row in 0..size.0 {
                let stored = std::slice::from_raw_parts_mut(to.at::<f16>(row, 0), size.1);
                isa.narrow_halves(std::slice::from_raw_parts(from.at(row, 0), size.1), stored);
            }
        } else {
            for_stored_type!(dtype, narrow, words: convert_block(from, to, size, |x: u32| x));
        }
    }
}

#[inline(always)]
pub(super) fn each<A: Copy, B>(a: &[A], out: &mut [B], function: impl Fn(A) -> B) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = function(a);
    }
}

#[inline(always)]
fn each_pair<A: Copy, B>(a: &[A], b: &[A], out: &mut [B], mut function: impl FnMut(A, A) -> B) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = function(a, b);
    }
}

/// Rounds at most `MOST` results to a narrow float or a tiny type, or wraps them to bytes.
#[inline(always)]
pub(super) fn round_singles<I: Isa, const MOST: usize>(isa: I, dtype: DType, lanes: &mut [f32]) {
    if dtype == DType::F16 {
        let narrow = &mut [f16::ZERO; MOST][..lanes.len()];
        isa.narrow_halves(lanes, narrow);
        isa.widen_halves(narrow, lanes);
    } else if dtype == DType::BF16 {
        lanes.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32());
    } else if dtype == DType::U8 {
        lanes.iter_mut().for_each(|x| *x = low_byte(*x).into());
    } else if dtype == DType::I8 {
        lanes.iter_mut().for_each(|x| *x = (low_byte(*x) as i8).into());
    } else if dtype.is_tiny() {
        round_to_tiny(dtype, lanes);
    }
}

#[inline(never)]
fn round_to_tiny(dtype: DType, lanes: &mut [f32]) {
    lanes.iter_mut().for_each(|x| *x = Scalar::Float((*x).into()).cast(dtype).to_f64() as f32);
}

/// `x as i64 as u8`, in a form that vectorises. Floats beyond 31 bits are multiples of 256.
#[inline(always)]
pub(super) fn low_byte(x: f32) -> u8 {
    let beyond = if x >= i64::MAX as f32 { -1.0 } else { 0.0 };
    let within = if x.abs() < i32::MAX as f32 { x } else { beyond };
    // SAFETY: the number is finite, and fits.
    unsafe { within.to_int_unchecked::<i32>() as u8 }
}

/// Wraps results to a narrow integer.
#[inline(always)]
pub(super) fn wrap_wholes(dtype: DType, lanes: &mut [i64]) {
    let spare = 64 - 8 * dtype.size() as u32;
    if spare > 0 && dtype.is_signed() {
        lanes.iter_mut().for_each(|x| *x = *x << spare >> spare);
    } else if spare > 0 {
        lanes.iter_mut().for_each(|x| *x &= (u64::MAX >> spare) as i64);
    }
}

/// The integer that a lane of `dtype` holds.
#[inline(always)]
pub(super) fn exact(dtype: DType, lane: i64) -> i128 {
    if dtype == DType::U64 { (lane as u64).into() } else { lane.into() }
}

#[inline(always)]
pub(super) fn unary_wholes(op: Unary, dtype: DType, a: &[i64], out: &mut [i64]) {
    each(a, out, |a| match op.apply(Scalar::Int(exact(dtype, a))) {
        Scalar::Int(result) => result as i64,
        Scalar::Float(result) => result as i64,
    });
}

#[inline(always)]
pub(super) fn binary_doubles(op: Binary, a: &[f64], b: &[f64], out: &mut [f64]) {
    match op {
        Binary::Add => each_pair(a, b, out, |a, b| a + b),
        Binary::Mul => each_pair(a, b, out, |a, b| a * b),
        other => each_pair(a, b, out, |a, b| other.apply_float(a, b)),
    }
}

/// Returns whether every result is defined.
#[inline(always)]
pub(super) fn binary_wholes(
    op: Binary,
    dtype: DType,
    a: &[i64],
    b: &[i64],
    out: &mut [i64],
) -> bool {
    let mut is_defined = true;
    match op {
        Binary::Add => each_pair(a, b, out, i64::wrapping_add),
        Binary::Sub => each_pair(a, b, out, i64::wrapping_sub),
        Binary::Mul => each_pair(a, b, out, i64::wrapping_mul),
        Binary::ShiftRight if dtype != DType::U64 => {
            each_pair(a, b, out, |a, b| a >> (b as u64).min(63))
        }
        other => each_pair(a, b, out, |a, b| {
            let result = other.apply_int(exact(dtype, a), exact(dtype, b));
            is_defined &= result.is_some();
            result.unwrap_or(0) as i64
        }),
    }
    is_defined
}

#[inline(always)]
pub(super) fn compare<T: Copy + PartialOrd>(op: Compare, a: &[T], b: &[T], out: &mut [f32]) {
    macro_rules! cases {
        ($($case:ident)*) => {
            match op {
                $(Compare::$case => each_pair(a, b, out, |a, b| if Compare::$case.apply(a, b) { 1.0 } else { 0.0 }),)*
            }
        };
    }
    cases!(Equal NotEqual Less LessOrEqual);
}

#[inline(always)]
pub(super) fn select(condition: &[f32], a: &[u64], b: &[u64], out: &mut [u64]) {
    for (((out, &condition), &a), &b) in out.iter_mut().zip(condition).zip(a).zip(b) {
        // By bits, which vectorises where a branch does not.
        *out = b ^ ((a ^ b) & u64::from(condition != 0.0).wrapping_neg());
    }
}
