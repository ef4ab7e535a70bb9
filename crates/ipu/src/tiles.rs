//! Maps the blocks of one IPU to its tiles, and follows each tile through the run.

use std::ops::Range;

use crate::costs::Cost;
use crate::lifetimes::{Block, Layout};
use crate::trace::{Home, Trace};
use crate::{Ipu, LiveTensor, Machine, Model, Use};

const LISTED_TENSORS: usize = 10;
const CHART_POINTS: usize = 512;

/// The memory of IPU `ipu`.
pub(crate) fn fill(
    trace: &Trace,
    costs: &[Cost],
    layout: &Layout,
    ipu: usize,
    model: Model,
) -> Ipu {
    let (blocks, machine) = (&layout.blocks[ipu], model.machine);
    let own = |&step: &usize| trace.steps[step].ipu == ipu && !trace.steps[step].is_hold();
    let steps: Vec<usize> = (0..trace.steps.len()).filter(own).collect();
    let temporary = |step: usize| costs[step].temporary_bytes * costs[step].tiles;

    let mut tiles = Tiles::new(machine, blocks);
    let always_live_bytes = tiles.live_total;
    let (mut peaks, mut live_bytes) = (tiles.live.clone(), Vec::new());
    for &step in &steps {
        tiles.advance_to(step);
        let (busy, idle) = peaks.split_at_mut(costs[step].tiles as usize);
        let (under_busy, under_idle) = tiles.live.split_at(busy.len());
        raise(busy, under_busy, costs[step].temporary_bytes);
        raise(idle, under_idle, 0);
        live_bytes.push(tiles.live_total + temporary(step));
    }

    let fullest = peaks.iter().copied().enumerate().rev().max_by_key(|&(_, bytes)| bytes);
    let (fullest_tile, fullest_tile_bytes) = fullest.unwrap_or_default();
    let upper = steps.iter().filter_map(|&step| Some(costs[step].plan?.upper_bytes)).max();
    let floor = upper.filter(|&x| x > 0).map_or(0, |upper| machine.upper_memory_start() + upper);
    let peak = steps.iter().zip(&live_bytes).rev().max_by_key(|&(_, bytes)| bytes).map(|x| *x.0);
    let is_live =
        |x: &&Block| x.steps.as_ref().is_none_or(|x| peak.is_some_and(|at| x.contains(&at)));
    let live: Vec<&Block> = blocks.iter().filter(is_live).collect();
    let held = |kind| match kind {
        Use::Temporary => peak.map_or(0, temporary),
        _ => live.iter().filter(|block| block.kind == kind).map(|block| block.bytes).sum(),
    };
    Ipu {
        always_live_bytes,
        peak_bytes: peaks.iter().sum(),
        fullest_tile,
        fullest_tile_bytes,
        fullest_tile_bytes_with_gaps: fullest_tile_bytes.max(floor),
        peak_layer: peak.map_or("", |step| trace.steps[step].name()).to_owned(),
        at_peak: Use::ALL.map(|kind| (kind, held(kind))).into(),
        largest: largest(trace, live),
        live_bytes: thinned(&live_bytes),
        ..Ipu::default()
    }
}

fn raise(peaks: &mut [u64], live: &[u64], extra: u64) {
    peaks.iter_mut().zip(live).for_each(|(peak, live)| *peak = (*peak).max(live + extra));
}

fn largest(trace: &Trace, mut live: Vec<&Block>) -> Vec<LiveTensor> {
    live.sort_by_key(|block| std::cmp::Reverse(block.bytes));
    let describe = |block: &Block| {
        let tensor = &trace.tensors[block.tensor?];
        let prefix = if tensor.home == Home::Constant { "a constant of " } else { "" };
        let (name, ty) = (format!("{prefix}{}", tensor.name), tensor.ty.to_string());
        Some(LiveTensor { name, ty, kind: block.kind, bytes: block.bytes })
    };
    live.into_iter().filter_map(describe).take(LISTED_TENSORS).collect()
}

fn thinned(bytes: &[u64]) -> Vec<u64> {
    let runs = bytes.chunks(bytes.len().div_ceil(CHART_POINTS).max(1));
    runs.filter_map(|run| run.iter().copied().max()).collect()
}

/// The bytes that each tile holds at a step.
struct Tiles<'a> {
    machine: &'a Machine,
    live: Vec<u64>,
    live_total: u64,
    /// What is still to happen, last first.
    events: Vec<Event<'a>>,
}

struct Event<'a> {
    step: usize,
    appears: bool,
    block: &'a Block,
    first_tile: usize,
}

impl<'a> Tiles<'a> {
    /// Those with only the always-live blocks. Each block starts on the tile after the end of the
    /// one before, so that small ones do not pile up.
    fn new(machine: &'a Machine, blocks: &'a [Block]) -> Self {
        let live = vec![0; machine.tiles];
        let mut tiles = Self { machine, live, live_total: 0, events: Vec::new() };
        let (mut next_resident, mut next_passing) = (0, 0);
        for block in blocks.iter().filter(|block| block.bytes > 0) {
            let next = if block.steps.is_none() { &mut next_resident } else { &mut next_passing };
            let event = |step, appears| Event { step, appears, block, first_tile: *next };
            match &block.steps {
                None => tiles.apply(&event(0, true)),
                Some(steps) if steps.is_empty() => {}
                Some(steps) => {
                    tiles.events.extend([event(steps.start, true), event(steps.end, false)])
                }
            }
            *next += block.bytes.div_ceil(block.tile_bytes) as usize;
        }
        tiles.events.sort_by_key(|event| std::cmp::Reverse(event.step));
        tiles
    }

    fn advance_to(&mut self, step: usize) {
        while let Some(event) = self.events.pop_if(|event| event.step <= step) {
            self.apply(&event);
        }
    }

    fn apply(&mut self, &Event { appears, block, first_tile, .. }: &Event) {
        let compute_tiles = self.machine.compute_tiles() as usize;
        let (computing, moving) = self.live.split_at_mut(compute_tiles);
        let tiles = if block.is_on_io_tiles { moving } else { computing };
        let signed = |bytes: u64| if appears { bytes } else { bytes.wrapping_neg() };
        let (count, first) = (tiles.len(), first_tile % tiles.len());
        let end = first + (block.bytes / block.tile_bytes) as usize;
        let mut add = |range: Range<usize>, bytes: u64| {
            tiles[range].iter_mut().for_each(|live| *live = live.wrapping_add(signed(bytes)));
        };
        add(first..end.min(count), block.tile_bytes);
        add(0..end.saturating_sub(count), block.tile_bytes);
        add(end % count..end % count + 1, block.bytes % block.tile_bytes);
        self.live_total = self.live_total.wrapping_add(signed(block.bytes));
    }
}
