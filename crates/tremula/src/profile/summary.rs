//! The summary for a terminal. Its sections also make up the front ends' summary report.

use std::cmp::Reverse;

use indexmap::IndexMap;
use tremula_ipu::{Estimate, Ipu};

use super::memory::{Block, Budget};
use super::steps::{Pass, StepRow};
use super::{Cost, Figures, Memory, Time};
use crate::report::{giga, milliseconds, percent};
use crate::sizes::format_size;
use crate::terminal::{Table, printable};

const LAYERS: usize = 12;
const KERNELS: usize = 6;
const TENSORS: usize = 5;
const PROSE_WIDTH: usize = 92;

pub(super) fn whole(figures: &Figures) -> String {
    let Figures { title, inputs, .. } = figures;
    format!(
        "Profile of {}\nInputs: {}\n\n{}",
        printable(title),
        printable(inputs),
        sections(figures)
    )
}

pub(crate) fn sections(figures: &Figures) -> String {
    let sections = [time(figures), memory(&figures.memory), ipu(&figures.ipu)];
    sections.into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n")
}

/// A heading, and blocks of lines under it.
fn section(heading: &str, blocks: impl IntoIterator<Item = String>) -> String {
    let indented = |block: String| block.lines().map(|line| format!("  {line}\n")).collect();
    let blocks: Vec<String> = blocks.into_iter().filter(|x| !x.is_empty()).map(indented).collect();
    format!("{}\n{}", printable(heading), blocks.join("\n"))
}

fn size(bytes: usize) -> String {
    format_size(bytes as u64)
}

/// It is empty before the first run.
fn time(figures: &Figures) -> String {
    let Some(time) = &figures.time else { return String::new() };
    let (runs, machine) = (time.runs, time.machine);
    let heading = format!(
        "Time, measured on the host (runs: {runs}, threads: {}, {})",
        machine.threads, machine.instruction_set
    );
    let rows = &figures.steps.rows;
    let layers = figures.layers.iter().map(|layer| (layer.name(), layer.cost));
    let kernels = sums(rows, |row| row.kernel);
    section(
        &heading,
        [
            totals(time, rows),
            costliest(("layer", LAYERS), layers.filter(|(_, cost)| cost.steps > 0).collect(), time),
            costliest(("kernel", KERNELS), kernels.into_iter().collect(), time),
        ],
    )
}

fn sums<'a>(rows: &[StepRow], key: impl Fn(&StepRow) -> &'a str) -> IndexMap<&'a str, Cost> {
    let mut sums = IndexMap::<_, Cost>::new();
    rows.iter().for_each(|row| sums.entry(key(row)).or_default().add(row.cost));
    sums
}

fn totals(time: &Time, rows: &[StepRow]) -> String {
    let mut table = Table::new("<><");
    let ms = |seconds| format!("{} ms", milliseconds(seconds));
    let share = |seconds| percent(seconds, time.seconds);
    table.row(["mean run", &ms(time.seconds), &format!("fastest {}", ms(time.fastest_seconds))]);
    let by_pass = sums(rows, |row| row.pass.name());
    let passes = Pass::ALL.iter().filter(|_| by_pass.len() > 1).filter_map(|pass| {
        Some(format!("{} {}", pass.name(), share(by_pass.get(pass.name())?.seconds)))
    });
    let (in_steps, passes) = (time.steps.seconds, passes.collect::<Vec<_>>().join(", "));
    let passes = if passes.is_empty() { passes } else { format!(": {passes}") };
    table.row(["in steps", &ms(in_steps), &format!("{}{passes}", share(in_steps))]);
    if time.idle_seconds > 0.0 {
        let why = format!("{}, as replicas or stages wait for others", share(time.idle_seconds));
        table.row(["idle", &ms(time.idle_seconds), &why]);
    }
    let whole = Cost { seconds: time.seconds, ..time.steps };
    let rates = [
        ("compute", "GFLOP/s", "float32", whole.flop_rate(), Some(time.machine.flop_rate)),
        ("traffic", "GB/s", "memory's", whole.byte_rate(), time.machine.byte_rate),
    ];
    for (name, unit, kind, rate, peak) in rates {
        let Some(rate) = rate else { continue };
        let against =
            |peak| format!("{} of the {kind} peak of {}", percent(rate, peak), giga(Some(peak)));
        let rate = format!("{} {unit}", giga(Some(rate)));
        table.row([name, &rate, &peak.map(against).unwrap_or_default()]);
    }
    table.to_string()
}

/// The `limit` slowest of `costs`, and one row for the rest.
fn costliest((noun, limit): (&str, usize), costs: Vec<(&str, Cost)>, time: &Time) -> String {
    let mut costs: Vec<_> = costs.into_iter().map(|(name, x)| (name.to_owned(), x)).collect();
    costs.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
    let rest = costs.split_off(if costs.len() > limit + 1 { limit } else { costs.len() });
    let others = format!("({} more)", rest.len());
    costs.extend((!rest.is_empty()).then(|| (others, rest.iter().map(|x| x.1).sum())));
    let mut table = Table::new(">>>>>><");
    table.row(["ms", "share", "GFLOP/s", "of peak", "bytes", "GB/s", noun]);
    for (name, cost) in costs {
        let of_peak = cost.flop_rate().map(|rate| percent(rate, time.machine.flop_rate));
        table.row([
            &milliseconds(cost.seconds),
            &percent(cost.seconds, time.seconds),
            &giga(cost.flop_rate()),
            &of_peak.unwrap_or_default(),
            &size(cost.bytes as usize),
            &giga(cost.byte_rate()),
            &name,
        ]);
    }
    table.to_string()
}

fn memory(memory: &Memory) -> String {
    let mut parts = Table::new("<>");
    for &(name, bytes) in memory.parts.iter().filter(|(_, bytes)| *bytes > 0) {
        parts.row([name, &size(bytes)]);
    }
    if memory.in_files > 0 {
        parts.row(["in files, not counted", &size(memory.in_files)]);
    }
    let (at_peak, live) = (memory.at_peak(), memory.live.get(memory.peak).copied().unwrap_or(0));
    let heading = format!("largest of {} temporaries in the peak of {}", at_peak.len(), size(live));
    let mut blocks = vec![parts.to_string(), tensors(&heading, at_peak)];
    if let Some(budget) = &memory.budget {
        if memory.planned_peak > budget.bytes {
            blocks.push(tensors("largest that are held all along", &memory.held));
        }
        blocks.push(verdict(budget, memory.planned_peak));
    }
    section(
        &format!("Memory, planned for the host: {} at the peak", size(memory.planned_peak)),
        blocks,
    )
}

fn tensors<'a>(heading: &str, blocks: impl IntoIterator<Item = &'a Block>) -> String {
    let mut table = Table::new("><<");
    for Block { name, ty, bytes } in blocks.into_iter().take(TENSORS) {
        table.row([&size(*bytes), ty, name]);
    }
    match table.to_string() {
        rows if rows.is_empty() => rows,
        rows => format!("{}:\n{rows}", printable(heading)),
    }
}

fn verdict(budget: &Budget, peak: usize) -> String {
    let Some(excess @ 1..) = peak.checked_sub(budget.bytes) else {
        return format!("within the budget of {}", size(budget.bytes));
    };
    let mut table = Table::new("><<<");
    for remedy in budget.remedies.iter().flatten() {
        let outcome = if remedy.saved_bytes >= excess { "fits" } else { "still over" };
        table.row([&size(remedy.saved_bytes), outcome, &remedy.option, &remedy.change]);
    }
    let advice = match &budget.remedies {
        Err(why) => format!("no remedy could be tried: {}", printable(why)),
        Ok(remedies) if remedies.is_empty() => "no option that was tried lowers it".to_owned(),
        Ok(_) => format!("planned again, these would save:\n{table}"),
    };
    format!("OVER the budget of {} by {}; {advice}", size(budget.bytes), size(excess))
}

fn ipu(estimate: &Result<Estimate, String>) -> String {
    let estimate = match estimate {
        Ok(estimate) => estimate,
        Err(why) => return format!("No IPU estimate: {}\n", printable(why)),
    };
    let Estimate { machine, ipus, replicas, .. } = estimate;
    let each = if *replicas > 1 { format!(" for each of {replicas} replicas") } else { "".into() };
    let verdict = if estimate.fits() { "fits" } else { "DOES NOT FIT" };
    let is_whole = machine.tiles == machine.chip.machine().tiles;
    let part = if is_whole { String::new() } else { format!(" with only {} tiles", machine.tiles) };
    let heading =
        format!("IPU estimate: {verdict} on {} x {}{part}{each}", ipus.len(), machine.name);
    let assumed = estimate.assumptions.iter().map(|(name, value)| format!("{name} {value}"));
    let notes = estimate.accuracy.iter().map(|accuracy| accuracy.label.clone());
    let notes = notes.chain([format!("Assumed: {}.", assumed.collect::<Vec<_>>().join(", "))]);
    let notes = notes.map(|note| wrapped(&printable(&note))).collect();
    let advice = estimate.advice.as_deref().map(wrapped).unwrap_or_default();
    section(&heading, [cycles(estimate), tiles(estimate), misfit(estimate), advice, notes])
}

/// `text` as lines of at most [`PROSE_WIDTH`] bytes, unless a word is longer.
fn wrapped(text: &str) -> String {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < PROSE_WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.to_owned()),
        }
    }
    lines.join("\n  ") + "\n"
}

fn cycles(estimate: &Estimate) -> String {
    let total = estimate.cycles.total();
    let kinds = estimate.cycles.by_kind().into_iter().filter(|(_, cycles)| *cycles > 0);
    let kinds = kinds.map(|(name, x)| format!("{name} {}", percent(x as f64, total as f64)));
    let (ms, kinds) = (milliseconds(estimate.seconds()), kinds.collect::<Vec<_>>().join(", "));
    format!("{total} cycles a run, or {ms} ms: {kinds}")
}

fn tiles(estimate: &Estimate) -> String {
    let (mut table, room) = (Table::new(">>>>>"), estimate.machine.tile_bytes);
    table.row(["IPU", "always live", "peak", "fullest tile", &format!("of {}", format_size(room))]);
    for (index, ipu) in estimate.ipus.iter().enumerate() {
        let sizes =
            [ipu.always_live_bytes, ipu.peak_bytes, ipu.fullest_tile_bytes].map(format_size);
        let share = percent(ipu.fullest_tile_bytes as f64, room as f64);
        table.row([index.to_string()].into_iter().chain(sizes).chain([share]));
    }
    match estimate.off_chip_bytes {
        0 => table.to_string(),
        bytes => format!("{table}off chip: {}", format_size(bytes)),
    }
}

/// The largest tensors of the fullest IPU and the remedies, unless the program fits.
fn misfit(estimate: &Estimate) -> String {
    let ipus = estimate.ipus.iter().enumerate().filter(|_| !estimate.fits());
    let Some((index, Ipu { largest, .. })) = ipus.min_by_key(|x| Reverse(x.1.fullest_tile_bytes))
    else {
        return String::new();
    };
    let block = |x: &tremula_ipu::LiveTensor| Block {
        name: x.name.clone(),
        ty: x.ty.clone(),
        bytes: x.bytes as usize,
    };
    let largest: Vec<Block> = largest.iter().map(block).collect();
    let largest = tensors(&format!("largest tensors at the peak of IPU {index}"), &largest);
    if estimate.remedies.is_empty() {
        return format!("{largest}\nno option that was tried lowers the fullest tile");
    }
    let mut table = Table::new("><><<");
    for remedy in &estimate.remedies {
        let outcome = if remedy.fits { "fits" } else { "still over" };
        let change = remedy.cycles as f64 / estimate.cycles.total().max(1) as f64 - 1.0;
        let (saved, cycles) =
            (format_size(remedy.saved_tile_bytes), format!("{:+.0}% cycles", 100.0 * change));
        table.row([&saved, outcome, &cycles, &remedy.option, &remedy.change]);
    }
    format!("{largest}\nplanned again, these would save on the fullest tile:\n{table}")
}
