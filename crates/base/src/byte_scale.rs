//! The 256 even steps that a tensor is quantised to when its own range decides them.

/// A byte `b` stands for `(b - zero) · step`.
#[derive(Clone, Copy)]
pub struct ByteScale {
    /// The distance between neighbouring numbers.
    pub step: f32,
    /// The byte that stands for zero.
    pub zero: u8,
}

impl ByteScale {
    /// The steps from `low` to `high`, between which zero must lie.
    pub fn spanning(low: f32, high: f32) -> Self {
        // Any step serves for a tensor of zeros, but zero itself would give NaN.
        let step = if low == high { 1.0 } else { (high - low) / 255.0 };
        Self { step, zero: (-low / step).round_ties_even() as u8 }
    }

    /// The byte nearest to `x`. That of NaN is 0.
    #[inline(always)]
    pub fn byte(self, x: f32) -> u8 {
        /// Adding this leaves a small whole number in the low bits, which vectorises.
        const SHIFT: f32 = (1 << 23) as f32;
        let steps = (x / self.step).round_ties_even() + f32::from(self.zero);
        let raised = if steps > 0.0 { steps } else { 0.0 };
        ((if raised < 255.0 { raised } else { 255.0 }) + SHIFT).to_bits() as u8
    }
}
