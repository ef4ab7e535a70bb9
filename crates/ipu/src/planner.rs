//! Splits a product over tiles, and in time, for the fewest cycles within a bound on memory.
//!
//! A tile receives its pieces of both operands and multiplies them into partial sums. If the terms
//! were split, the partial sums are then exchanged and added up.

use std::fmt::{self, Display};

use crate::machine::{EXCHANGE_BYTES_PER_CYCLE, MatrixUnit, WORKERS};
use crate::product::Shape;
use crate::{Cycles, Model};

/// The numbers of rounds that are tried if one is not enough.
const ROUNDS: [u64; 12] = [2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 512, 4096];
/// Without the matrix unit, terms and columns are still cut at whole vectors.
const PLAIN_GRAIN: u64 = 4;

/// A product, and all else that its plan depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub shape: Shape,
    pub element_bytes: u64,
    pub partial_bytes: u64,
    /// The bytes of the operands that are laid out for another pass.
    pub rearranged_bytes: u64,
    /// The temporary memory that a tile should not exceed.
    pub tile_limit: u64,
}

/// Into how many pieces each dimension is cut.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    groups: u64,
    rows: u64,
    terms: u64,
    columns: u64,
    /// The pieces that are computed one after another.
    rounds: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub split: Split,
    compute: f64,
    exchange: f64,
    sync: f64,
    /// On each of its tiles.
    pub temporary_bytes: u64,
    /// Those of them that must lie in the upper memory.
    pub upper_bytes: u64,
}

impl Split {
    pub fn tiles(self) -> u64 {
        self.groups * self.rows * self.terms * self.columns
    }
}

impl Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { groups, rows, terms, columns, rounds } = *self;
        write!(f, "{} tiles: groups {groups}, rows {rows}, ", self.tiles())?;
        write!(f, "terms {terms}, columns {columns}")?;
        if rounds > 1 { write!(f, ", in {rounds} rounds") } else { Ok(()) }
    }
}

impl Plan {
    fn total(&self) -> f64 {
        self.compute + self.exchange + self.sync
    }

    pub fn cycles(&self) -> Cycles {
        let [compute, exchange, sync] = [self.compute, self.exchange, self.sync].map(|x| x as u64);
        Cycles { compute, exchange, sync, ..Cycles::default() }
    }
}

/// The fastest plan within the problem's limit. As in the original, a limit that no plan meets is
/// doubled until one does.
pub(crate) fn plan(problem: &Problem, model: Model) -> Plan {
    let mut search = Search { problem, model, limit: u64::MAX, best: None, least_bytes: u64::MAX };
    search.try_rounds(1);
    search.limit = problem.tile_limit.max(1);
    loop {
        if let Some(plan) = search.best.take().filter(|x| x.temporary_bytes <= search.limit) {
            return plan;
        }
        search.try_rounds(1);
        ROUNDS.into_iter().for_each(|rounds| search.try_rounds(rounds));
        if search.best.is_none() {
            while search.limit < search.least_bytes {
                search.limit = search.limit.saturating_mul(2);
            }
        }
    }
}

struct Search<'a> {
    problem: &'a Problem,
    model: Model<'a>,
    limit: u64,
    best: Option<Plan>,
    least_bytes: u64,
}

/// One way to compute a round of a product, which remains to be split.
struct Round {
    shape: Shape,
    count: u64,
    unit: Option<MatrixUnit>,
    /// A tile's share of the operands that are rearranged or unfolded first.
    rearranged_bytes: f64,
}

/// The sizes of the piece that one tile computes.
struct Piece {
    groups: u64,
    rows: u64,
    terms: u64,
    columns: u64,
}

impl Search<'_> {
    /// Tries each form of the product, cut into `count` rounds by its columns or by its terms.
    fn try_rounds(&mut self, count: u64) {
        let Problem { shape, element_bytes, partial_bytes, rearranged_bytes, .. } = self.problem;
        let machine = self.model.machine;
        let unit = machine.matrix_unit(*element_bytes, *partial_bytes);
        let unfolding = match shape.taps() {
            1 => 0.0,
            taps => (shape.groups * shape.terms * taps * element_bytes) as f64 * shape.rows as f64,
        };
        let mut forms = vec![(shape.clone(), 0.0), (shape.swapped(), unfolding)];
        forms.extend((unfolding > 0.0).then(|| (shape.unfolded(), unfolding)));
        for (form, unfolding) in forms {
            let bytes = *rearranged_bytes as f64 + unfolding;
            let rearranged_bytes = bytes / (count * machine.compute_tiles()) as f64;
            let is_thin = form.terms < unit.inputs || form.rows.min(form.columns) < unit.outputs;
            for shape in in_rounds(&form, count) {
                let mut round = Round { shape, count, unit: Some(unit), rearranged_bytes };
                self.try_splits(&round);
                if is_thin {
                    round.unit = None;
                    self.try_splits(&round);
                }
            }
        }
    }

    /// Tries each split of the groups, terms and columns. The rows take the tiles that are left.
    fn try_splits(&mut self, round: &Round) {
        let (shape, tiles) = (&round.shape, self.model.machine.compute_tiles());
        let grains = round.unit.map_or((PLAIN_GRAIN, PLAIN_GRAIN), |x| (x.inputs, x.outputs));
        for (groups, group_size) in cuts(shape.groups, 1, tiles) {
            for (terms, term_size) in cuts(shape.terms, grains.0, tiles / groups) {
                for (columns, column_size) in cuts(shape.columns, grains.1, tiles / groups / terms)
                {
                    let even = shape.rows.div_ceil(tiles / (groups * terms * columns));
                    let rows = even.max(WORKERS).min(shape.rows);
                    let piece =
                        Piece { groups: group_size, rows, terms: term_size, columns: column_size };
                    let rows = shape.rows.div_ceil(rows);
                    let split = Split { groups, rows, terms, columns, rounds: round.count };
                    self.consider(self.cost(round, split, &piece));
                }
            }
        }
    }

    fn consider(&mut self, plan: Plan) {
        self.least_bytes = self.least_bytes.min(plan.temporary_bytes);
        if plan.temporary_bytes <= self.limit && self.best.is_none_or(|x| plan.total() < x.total())
        {
            self.best = Some(plan);
        }
    }

    fn cost(&self, round: &Round, split: Split, piece: &Piece) -> Plan {
        let (shape, constants) = (&round.shape, self.model.constants);
        let (element_bytes, partial_bytes) =
            (self.problem.element_bytes, self.problem.partial_bytes);
        let [groups, rows, terms, columns, taps] =
            [piece.groups, piece.rows, piece.terms, piece.columns, shape.taps()].map(|n| n as f64);
        let multiplying = groups
            * taps
            * match round.unit {
                Some(unit) => {
                    let blocks =
                        piece.terms.div_ceil(unit.inputs) * piece.columns.div_ceil(unit.outputs);
                    let streaming = piece.rows.next_multiple_of(WORKERS) * unit.cycles_per_row;
                    let sliding = if shape.axes.is_empty() { 1.0 } else { constants.window_factor };
                    sliding * blocks as f64 * (constants.block_cycles + streaming as f64)
                }
                None => rows * terms * columns / constants.plain_macs_per_cycle,
            };
        let operands = groups * terms * (shape.rows_under(piece.rows) + taps * columns);
        let operand_bytes = operands * element_bytes as f64;
        let partials = groups * rows * columns;
        let own_bytes = partials * partial_bytes as f64;
        // A tile adds up whole vectors, so a small result is summed on few tiles.
        let summed = partials.max((split.terms * PLAIN_GRAIN) as f64);
        let gathered_bytes = if split.terms > 1 { summed * partial_bytes as f64 } else { 0.0 };
        let temporary = own_bytes + operand_bytes.max(gathered_bytes) + round.rearranged_bytes;
        let compute = multiplying
            + summed * constants.partial_cycles
            + round.rearranged_bytes * constants.rearrange_cycles;
        let exchange = operand_bytes / constants.operand_bytes_per_cycle
            + gathered_bytes / EXCHANGE_BYTES_PER_CYCLE;
        let count = round.count as f64;
        Plan {
            split,
            compute: count * compute,
            exchange: count * exchange,
            sync: count * constants.product_cycles,
            temporary_bytes: (temporary * constants.temporary_factor) as u64,
            upper_bytes: if round.unit.is_some() { own_bytes as u64 } else { 0 },
        }
    }
}

/// What one of `count` rounds computes, for each dimension that is long enough to be cut so.
fn in_rounds(shape: &Shape, count: u64) -> Vec<Shape> {
    let part = |size: u64| (size >= count).then(|| size.div_ceil(count));
    let by_columns = part(shape.columns).map(|columns| Shape { columns, ..shape.clone() });
    let by_terms = part(shape.terms).map(|terms| Shape { terms, ..shape.clone() });
    by_columns.into_iter().chain(by_terms.filter(|_| count > 1)).collect()
}

/// Each number of pieces up to `most` that makes them smaller, with their size. They are cut at
/// multiples of `grain`.
fn cuts(size: u64, grain: u64, most: u64) -> impl Iterator<Item = (u64, u64)> {
    let grains = size.div_ceil(grain);
    let next = move |&(_, each): &(u64, u64)| {
        let pieces = (each > 1).then(|| grains.div_ceil(each - 1))?;
        (pieces <= most).then(|| (pieces, grains.div_ceil(pieces)))
    };
    std::iter::successors(Some((1, grains)), next)
        .map(move |(pieces, each)| (pieces, size.min(each * grain)))
}
