//! Pooling, and the sliding of windows that convolution shares with it.

use serde::{Deserialize, Serialize};

use super::{Composite, Padding, arity, require_type};
use crate::gradient::Backward;
use crate::{Binary, DType, Error, Expr, Layout, Result, Scalar, Span, Type, Window, ensure};

/// Without a kernel, each tap of a window becomes a few nodes.
const MAX_EXPANDED_TAPS: usize = 1 << 18;

/// The type of `x`, which is `[batch, channels, spatial..]`, after `windows` slide over it.
pub(super) fn windowed_type(x: &Type, windows: &[Window]) -> Result<Type> {
    ensure!(
        x.rank() == windows.len() + 2,
        "{x} does not have a batch axis, a channel axis and {} spatial axes",
        windows.len()
    );
    let mut result = x.clone();
    for (size, window) in result.shape[2..].iter_mut().zip(windows) {
        *size = window.positions(*size)?;
    }
    Ok(result)
}

/// `x` with the padding of `windows` around it.
fn padded<'p>(x: Expr<'p>, windows: &[Window], fill: Scalar) -> Result<Expr<'p>> {
    let spatial = windows.iter().map(|window| Padding::ends(window.padding));
    x.pad([Padding::default(); 2].into_iter().chain(spatial).collect(), fill)
}

/// For each tap of the windows in row-major order, the part of the padded `x` that passes under it.
fn tap_spans(x: Expr, windows: &[Window]) -> Result<Vec<Vec<Span>>> {
    let positions = windowed_type(&x.ty(), windows)?.shape;
    let sizes: Vec<usize> = windows.iter().map(|window| window.size).collect();
    if sizes.iter().fold(1usize, |taps, &size| taps.saturating_mul(size)) > MAX_EXPANDED_TAPS {
        return Err(Error::unsupported(format!(
            "a window of {sizes:?} over {} has no kernel, and over {MAX_EXPANDED_TAPS} taps",
            x.ty()
        )));
    }
    let grid = Layout::row_major(&sizes);
    let under = |tap: usize| {
        let mut spans = x.whole_spans();
        for (axis, window) in windows.iter().enumerate() {
            let start = tap / grid.strides[axis] as usize % window.size * window.dilation;
            spans[axis + 2] =
                Span { start, step: window.stride as isize, len: positions[axis + 2] };
        }
        spans
    };
    Ok((0..grid.count()).map(under).collect())
}

/// For each tap, the elements of `x` that pass under it.
pub(super) fn taps<'p>(x: Expr<'p>, windows: &[Window], fill: Scalar) -> Result<Vec<Expr<'p>>> {
    let padded = padded(x, windows, fill)?;
    tap_spans(x, windows)?.into_iter().map(|spans| padded.slice(spans)).collect()
}

/// Combines the elements under each position of a window over `[batch, channels, spatial..]`.
///
/// Padding takes no part.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pool {
    /// `Add` or `Max`.
    pub op: Binary,
    /// One for each spatial axis.
    pub windows: Vec<Window>,
}

impl Composite for Pool {
    fn infer(&self, operands: &[&Type]) -> Result<Type> {
        let ([x], op) = (arity(operands)?, self.op);
        let is_known = matches!(op, Binary::Add | Binary::Max);
        ensure!(is_known && op.accepts(x.dtype), "cannot pool {x} by {op:?}");
        windowed_type(x, &self.windows)
    }

    fn expand<'p>(&self, x: &[Expr<'p>]) -> Result<Expr<'p>> {
        let fill = self.op.identity(x[0].dtype()).ok_or_else(|| Error::internal("no identity"))?;
        let taps = taps(x[0], &self.windows, fill)?;
        taps[1..].iter().try_fold(taps[0], |total, &tap| total.binary(self.op, tap))
    }
}

impl Pool {
    pub(super) fn backward(&self, backward: &mut Backward) -> Result<()> {
        let (x, dy) = (backward.operands[0], backward.cotangent(0)?);
        backward.give(0, || x.builder.apply_one(PoolGradient { of: self.clone() }, &[x, dy]))
    }
}

/// `(x, dy)` gives the gradient of the input of a pooling. That of a maximum goes to the first of
/// the greatest elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PoolGradient {
    /// The forward op.
    pub of: Pool,
}

impl Composite for PoolGradient {
    fn infer(&self, operands: &[&Type]) -> Result<Type> {
        let [x, dy] = arity(operands)?;
        require_type(dy, &self.of.infer(&[x])?, "the gradient")?;
        Ok(x.clone())
    }

    fn expand<'p>(&self, operands: &[Expr<'p>]) -> Result<Expr<'p>> {
        let (x, dy, windows) = (operands[0], operands[1], &self.of.windows);
        let winners = (self.of.op == Binary::Max).then(|| winning_taps(x, windows)).transpose()?;
        let mut total = padded(x.zeros_like()?, windows, Scalar::Int(0))?;
        for (tap, spans) in (0i64..).zip(tap_spans(x, windows)?) {
            let share = winners.map_or(Ok(dy), |winners| dy.where_else(winners.equal(tap)?, 0))?;
            total = total.update_slice(spans.clone(), (total.slice(spans)? + share)?)?;
        }
        let mut inside = x.whole_spans();
        inside[2..]
            .iter_mut()
            .zip(windows)
            .for_each(|(span, window)| span.start = window.padding.0);
        total.slice(inside)
    }
}

/// At each position, the first tap with the greatest element, or -1 if none is above the least value.
fn winning_taps<'p>(x: Expr<'p>, windows: &[Window]) -> Result<Expr<'p>> {
    let least = Scalar::range_of(x.dtype()).0;
    let (mut best, mut winners) =
        (x.builder.scalar(x.dtype(), least)?, x.builder.scalar(DType::I64, -1)?);
    for (tap, elements) in (0i64..).zip(taps(x, windows, least)?) {
        let wins = elements.greater(best)?;
        best = elements.where_else(wins, best)?;
        winners = x.builder.scalar(winners.dtype(), tap)?.where_else(wins, winners)?;
    }
    Ok(winners)
}

impl Expr<'_> {
    /// See [`Pool`].
    pub fn pool(self, op: Binary, windows: Vec<Window>) -> Result<Self> {
        self.apply(Pool { op, windows })
    }
}
