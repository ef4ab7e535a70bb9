//! The choices that change what a model computes.

use std::str::FromStr;

use tremula_base::{Error, Result};
use tremula_compiler as compiler;

use crate::scaling::Scaling;

/// Numerics, and how a trainer takes a step and scales it out. The defaults are float32 with
/// IEEE 754's behaviour.
///
/// ```
/// use tremula::{Options, Precision};
///
/// let options = Options::new().precision(Precision::Float16).stochastic_rounding(true).seed(7);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Options {
    pub(crate) seed: u64,
    pub(crate) accumulation: usize,
    pub(crate) precision: compiler::Precision,
    pub(crate) loss_scale: LossScale,
    pub(crate) dropout: bool,
    pub(crate) numerics: compiler::Numerics,
    pub(crate) scaling: Scaling,
}

/// The floats that a float32 model is converted to. Its inputs and outputs keep their types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is converted.
    Float32,
    /// Weights and activations are float16.
    Float16,
    /// Weights and activations are bfloat16.
    BFloat16,
    /// Activations are float16, and trained weights stay float32.
    MixedFloat16,
    /// Activations are bfloat16, and trained weights stay float32.
    MixedBFloat16,
}

/// What a finite result becomes if it is too large for float16 or bfloat16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    /// An infinity.
    Infinity,
    /// The largest finite value.
    Saturate,
    /// NaN.
    Nan,
}

/// A floating-point fault that can stop a run, with an error that names the op and the element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trap {
    /// `inv`: an operation gives NaN, or has a NaN operand.
    Invalid,
    /// `div0`: finite operands give an exact infinity.
    DivisionByZero,
    /// `oflo`: a result is too large for its type.
    Overflow,
}

/// The factor that keeps small gradients from vanishing in float16. It is divided out again.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LossScale {
    /// This factor.
    Fixed(f64),
    /// 65536 at first. An overflow skips the update and halves it, and 2000 calm steps double it.
    Auto,
}

impl Default for Options {
    fn default() -> Self {
        let (precision, numerics, scaling) = Default::default();
        let loss_scale = LossScale::Fixed(1.0);
        Self { seed: 0, accumulation: 1, precision, loss_scale, dropout: true, numerics, scaling }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Seeds dropout, stochastic rounding and a new head. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Splits each batch into this many parts and averages their gradients, which saves memory.
    pub fn accumulation(self, parts: usize) -> Self {
        Self { accumulation: parts, ..self }
    }

    /// Converts the model's float32 arithmetic.
    pub fn precision(self, precision: Precision) -> Self {
        let precision = match precision {
            Precision::Float32 => compiler::Precision::Float32,
            Precision::Float16 => compiler::Precision::Float16,
            Precision::BFloat16 => compiler::Precision::BFloat16,
            Precision::MixedFloat16 => compiler::Precision::MixedFloat16,
            Precision::MixedBFloat16 => compiler::Precision::MixedBFloat16,
        };
        Self { precision, ..self }
    }

    /// Rounds narrow floats to either neighbour, with the odds that keep their expected value.
    pub fn stochastic_rounding(mut self, on: bool) -> Self {
        self.numerics.stochastic_rounding = on;
        self
    }

    /// Scales the loss for the backward pass.
    pub fn loss_scale(self, loss_scale: LossScale) -> Self {
        Self { loss_scale, ..self }
    }

    /// Chooses what overflow gives.
    pub fn overflow(mut self, overflow: Overflow) -> Self {
        self.numerics.overflow = match overflow {
            Overflow::Infinity => compiler::Overflow::Infinity,
            Overflow::Saturate => compiler::Overflow::Saturate,
            Overflow::Nan => compiler::Overflow::Nan,
        };
        self
    }

    /// Adds a trap.
    pub fn trap(mut self, trap: Trap) -> Self {
        let traps = &mut self.numerics.traps;
        match trap {
            Trap::Invalid => traps.invalid = true,
            Trap::DivisionByZero => traps.division_by_zero = true,
            Trap::Overflow => traps.overflow = true,
        }
        self
    }

    /// Rounds the running sums of float16 products and convolutions to float16.
    pub fn half_partials(mut self, on: bool) -> Self {
        self.numerics.half_partials = on.into();
        self
    }

    /// Whether norms subtract the mean before they take the variance. The default is that they do.
    pub fn stable_norm(mut self, on: bool) -> Self {
        self.numerics.fast_statistics = !on;
        self
    }

    /// Whether the model's dropout acts in training. The default is that it does.
    pub fn dropout(self, on: bool) -> Self {
        Self { dropout: on, ..self }
    }

    pub(crate) fn for_compiler(&self) -> compiler::Options {
        let (numerics, scheduling) = (self.numerics, self.scaling.scheduling());
        compiler::Options { numerics, scheduling, ..compiler::Options::default() }
    }

    /// Refuses what has no meaning in inference.
    pub(crate) fn check_for_session(&self) -> Result<()> {
        let default = Self::default();
        let changed = [
            ("accumulation", self.accumulation != default.accumulation),
            ("loss_scale", self.loss_scale != default.loss_scale),
            ("stochastic_rounding", self.numerics.stochastic_rounding),
        ];
        match changed
            .into_iter()
            .chain(self.scaling.for_trainers_only())
            .find(|&(_, is_changed)| is_changed)
        {
            Some((name, _)) => Err(Error::input(format!("the option {name} is for trainers only"))),
            None => Ok(()),
        }
    }

    pub(crate) fn check_for_trainer(&self) -> Result<()> {
        match self.loss_scale {
            _ if self.accumulation == 0 => Err(Error::input("accumulation must be at least 1")),
            LossScale::Fixed(scale) if !(scale > 0.0 && scale.is_finite()) => {
                Err(Error::input(format!("the loss scale must be positive, not {scale}")))
            }
            LossScale::Auto if self.numerics.overflow == compiler::Overflow::Saturate => {
                Err(Error::input("an automatic loss scale cannot see overflows that saturate"))
            }
            _ => self.scaling.check(),
        }
    }
}

/// Implements `FromStr` and `Display` with the names that Python and the command use.
///
/// A name is read in either case, and with `-` for `_`.
macro_rules! parse_by_name {
    ($type:ident, $what:literal, $($name:literal => $variant:ident),*) => {
        impl std::str::FromStr for $type {
            type Err = tremula_base::Error;

            fn from_str(text: &str) -> tremula_base::Result<Self> {
                match text.trim().to_ascii_lowercase().replace('-', "_").as_str() {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(tremula_base::Error::input(format!(
                        "{} must be one of {:?}, not {text:?}", $what, [$($name),*]
                    ))),
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}
pub(crate) use parse_by_name;

parse_by_name!(Precision, "the precision", "float32" => Float32, "float16" => Float16,
    "bfloat16" => BFloat16, "mixed_float16" => MixedFloat16, "mixed_bfloat16" => MixedBFloat16);
parse_by_name!(Overflow, "overflow", "infinity" => Infinity, "saturate" => Saturate, "nan" => Nan);
parse_by_name!(Trap, "a trap", "inv" => Invalid, "div0" => DivisionByZero, "oflo" => Overflow);

impl FromStr for LossScale {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal =
            |_| Error::input(format!("a loss scale is a number or \"auto\", not {text:?}"));
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            number => number.parse().map(Self::Fixed).map_err(refusal),
        }
    }
}
