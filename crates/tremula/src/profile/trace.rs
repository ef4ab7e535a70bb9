//! The timeline in Chrome's trace event format, which Perfetto opens.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tremula_base::Result;
use tremula_ipu::Estimate;

use super::timeline::{StageSpan, StepSpan};
use super::{Figures, json::inert, summary};

/// A viewer shows each "process" as a group of tracks.
const THREADS: usize = 1;
const STAGES: usize = 2;
const MEMORY: usize = 3;
const IPUS: usize = 4;

/// Keeps the tracks of different groups apart, which some viewers tell by their number alone.
const TRACKS_IN_GROUP: usize = 1 << 24;

pub(super) fn json(figures: &Figures) -> Result<String> {
    let mut trace = Trace::default();
    trace.threads(figures)?;
    trace.stages(&figures.timeline.stages)?;
    trace.memory(figures)?;
    figures.estimate().map_or(Ok(()), |estimate| trace.ipus(estimate))?;
    let summary = summary::whole(figures);
    let about = inert(&json!({ "summary": summary.lines().collect::<Vec<_>>() }))?;
    Ok(format!("{{\"otherData\":{about},\"traceEvents\":[\n{}\n]}}\n", trace.events.join(",\n")))
}

#[derive(Default)]
struct Trace {
    events: Vec<String>,
    /// The groups and the tracks that have their names.
    named: BTreeSet<usize>,
}

/// A row of a viewer, by its group and its number there.
type Track = (usize, usize);

impl Trace {
    fn threads(&mut self, Figures { timeline, steps, layers, .. }: &Figures) -> Result<()> {
        for &StepSpan(start, end, row, thread, replica) in &timeline.steps {
            let step = &steps.rows[row];
            self.name((THREADS, thread), || format!("thread {thread}"))?;
            let details = json!({
                "layer": layers[step.layer].name(), "origin": step.origin, "kernel": step.kernel,
                "result": step.result, "pass": step.pass, "replica": replica,
            });
            let name = if step.ops.is_empty() { step.kernel } else { &step.ops };
            self.slice((THREADS, thread), name, (start, end), details)?;
        }
        Ok(())
    }

    fn stages(&mut self, stages: &[StageSpan]) -> Result<()> {
        let lanes = stages.iter().filter_map(|stage| stage.lane).max().map_or(1, |last| last + 2);
        for StageSpan { start, end, name, lane, replica, micro_batch } in stages {
            let track = (STAGES, replica * lanes + lane.map_or(0, |lane| lane + 1));
            self.name(track, || match lane {
                Some(lane) => format!("replica {replica}, stage {lane}"),
                None => format!("replica {replica}, transfers"),
            })?;
            self.slice(track, name, (*start, *end), json!({ "micro-batch": micro_batch }))?;
        }
        Ok(())
    }

    /// A counter of what the plan holds during each step of the first thread.
    fn memory(&mut self, Figures { timeline, steps, memory, .. }: &Figures) -> Result<()> {
        let mut live = vec![0; steps.rows.len()];
        for (row, &bytes) in memory.schedule.iter().zip(&memory.live) {
            row.iter().for_each(|&row| live[row] = bytes.max(live[row]));
        }
        for &StepSpan(start, _, row, ..) in timeline.steps.iter().filter(|span| span.3 == 0) {
            self.name_group(MEMORY)?;
            self.add(json!({
                "ph": "C", "pid": MEMORY, "name": "live temporaries (planned)",
                "ts": microseconds(start), "args": { "bytes": live[row] },
            }))?;
        }
        Ok(())
    }

    /// Each IPU's layers end to end, since an estimate has only their sums.
    fn ipus(&mut self, estimate: &Estimate) -> Result<()> {
        let mut ends = vec![0u64; estimate.ipus.len()];
        let nanoseconds = |cycles: u64| (cycles as f64 * 1e9 / estimate.machine.clock_hertz) as u64;
        for layer in estimate.layers.iter().filter(|layer| layer.cycles.total() > 0) {
            let (track, start) = ((IPUS, layer.ipu), ends[layer.ipu]);
            ends[layer.ipu] = start.saturating_add(layer.cycles.total());
            self.name(track, || format!("IPU {} (estimated)", layer.ipu))?;
            let details = json!({
                "estimated cycles": layer.cycles, "calibrated cycles": layer.calibrated_cycles,
                "split": layer.split,
            });
            let span = (nanoseconds(start), nanoseconds(ends[layer.ipu]));
            self.slice(track, &layer.name, span, details)?;
        }
        Ok(())
    }

    fn slice(&mut self, track: Track, name: &str, span: (u64, u64), details: Value) -> Result<()> {
        self.add(json!({
            "ph": "X", "pid": track.0, "tid": number(track), "name": name, "args": details,
            "cat": if track.0 == IPUS { "estimated" } else { "measured" },
            "ts": microseconds(span.0), "dur": microseconds(span.1 - span.0),
        }))
    }

    fn name(&mut self, track: Track, name: impl FnOnce() -> String) -> Result<()> {
        if !self.named.insert(number(track)) {
            return Ok(());
        }
        self.name_group(track.0)?;
        self.add(json!({
            "ph": "M", "pid": track.0, "tid": number(track), "name": "thread_name",
            "args": { "name": name() },
        }))
    }

    fn name_group(&mut self, group: usize) -> Result<()> {
        let name = match group {
            _ if !self.named.insert(group) => return Ok(()),
            THREADS => "Host threads (measured)",
            STAGES => "Pipeline stages (measured)",
            MEMORY => "Host memory (planned)",
            _ => "IPU estimate (not measured; each layer's sum, end to end)",
        };
        self.add(
            json!({ "ph": "M", "pid": group, "name": "process_name", "args": { "name": name } }),
        )
    }

    fn add(&mut self, event: Value) -> Result<()> {
        inert(&event).map(|event| self.events.push(event))
    }
}

fn number((group, track): Track) -> usize {
    group * TRACKS_IN_GROUP + track
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}
