//! Plans a program that is too large for the host again, with each change that might help.
//!
//! A plan is only compiled. Its weights are not made and its arena is not allocated.

use std::cmp::Reverse;

use tremula_base::{Result, interrupt};

use crate::panics::catch_panic;
use crate::profile::HostRemedy;
use crate::{Offload, Options, Precision, Recompute, StepOrder};

/// A change is listed if it saves at least this part of the whole.
const LEAST_SAVING: usize = 200;

/// A change to the options of a session or a trainer.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Recompute,
    /// Into this many micro-batches.
    Accumulate(usize),
    /// Into this many runs of a session, which is told so through the option `accumulation`.
    SplitBatch(usize),
    MixedPrecision,
    HalfPrecision,
    ShardState,
    OffloadActivations,
    StateInFiles,
    StateAndActivationsInFiles,
    BestOrder,
}

impl Change {
    fn apply(self, options: Options) -> Options {
        match self {
            Self::Recompute => options.recompute(Recompute::Auto),
            Self::Accumulate(parts) | Self::SplitBatch(parts) => options.accumulation(parts),
            Self::MixedPrecision => options.precision(Precision::MixedBFloat16),
            Self::HalfPrecision => options.precision(Precision::Float16),
            Self::ShardState => options.shard_optimizer(true),
            Self::OffloadActivations => options.offload(Offload::Activations),
            Self::StateInFiles => options.offload(Offload::Optimizer).offload_dir("."),
            Self::StateAndActivationsInFiles => {
                Self::StateInFiles.apply(options).offload(Offload::Activations)
            }
            Self::BestOrder => options.ordering(StepOrder::Best),
        }
    }

    /// What is done, and the option that does it.
    fn describe(self) -> (String, String) {
        let (change, option) = match self {
            Self::Accumulate(parts) => {
                let change = format!("split each batch into {parts} micro-batches");
                return (change, format!("accumulation={parts}"));
            }
            Self::SplitBatch(parts) => {
                return (format!("run the batch in {parts} parts"), "the batch size".to_owned());
            }
            Self::Recompute => ("recompute activations", "recompute=\"auto\""),
            Self::MixedPrecision => {
                ("use bfloat16 for activations", "precision=\"mixed_bfloat16\"")
            }
            Self::HalfPrecision => ("use float16", "precision=\"float16\""),
            Self::ShardState => ("shard the optimizer's state", "shard_optimizer=True"),
            Self::OffloadActivations => ("offload activations", "offload=[\"activations\"]"),
            Self::StateInFiles => {
                ("keep the optimizer's state in files", r#"offload=["optimizer"], offload_dir=".""#)
            }
            Self::StateAndActivationsInFiles => (
                "keep the optimizer's state and activations in files",
                r#"offload=["optimizer", "activations"], offload_dir=".""#,
            ),
            Self::BestOrder => ("order steps for the lowest peak", "ordering=\"best\""),
        };
        (change.to_owned(), option.to_owned())
    }
}

/// What a search varies, and what it has to reach.
pub(crate) struct Search<'a> {
    pub options: &'a Options,
    /// The bytes that have to be saved.
    pub excess: usize,
    /// Plans under some options, and gives the size that matters.
    pub size_under: &'a dyn Fn(&Options) -> Result<usize>,
}

impl Search<'_> {
    /// Each change that helps, the best first, and all together if none is enough.
    ///
    /// A list of `candidates` has the degrees of one change. The first that is enough stands for it.
    pub fn remedies(&self, candidates: &[Vec<Change>]) -> Result<Vec<HostRemedy>> {
        let before = catch_panic(|| (self.size_under)(self.options))?;
        let mut found: Vec<_> = candidates.iter().filter_map(|x| self.mildest(x, before)).collect();
        found.retain(|(_, saved)| *saved > before / LEAST_SAVING);
        found.sort_by_key(|(_, saved)| Reverse(*saved));
        let mut remedies: Vec<_> = found.iter().map(|&(x, saved)| remedy(&[x], saved)).collect();
        let (mut chosen, mut most) = (Vec::new(), 0);
        for (change, alone) in found {
            if most >= self.excess {
                break;
            }
            chosen.push(change);
            match if chosen.len() == 1 { alone } else { self.saving(&chosen, before) } {
                saved if saved > most + before / LEAST_SAVING => most = saved,
                _ => _ = chosen.pop(),
            }
        }
        remedies.splice(0..0, (chosen.len() > 1).then(|| remedy(&chosen, most)));
        interrupt::check().map(|()| remedies)
    }

    /// The first of `degrees` that is enough, or else the best, with its saving.
    fn mildest(&self, degrees: &[Change], before: usize) -> Option<(Change, usize)> {
        let mut best: Option<(Change, usize)> = None;
        for &change in degrees {
            let saved = self.saving(&[change], before);
            if best.is_none_or(|(_, most)| saved > most + before / LEAST_SAVING) {
                best = Some((change, saved));
            }
            if saved >= self.excess {
                return Some((change, saved));
            }
        }
        best
    }

    /// A change with which the program cannot be planned saves nothing.
    fn saving(&self, changes: &[Change], before: usize) -> usize {
        let options = changes.iter().fold(self.options.clone(), |all, change| change.apply(all));
        catch_panic(|| (self.size_under)(&options)).map_or(0, |after| before.saturating_sub(after))
    }
}

fn remedy(changes: &[Change], saved_bytes: usize) -> HostRemedy {
    let (changes, options): (Vec<_>, Vec<_>) = changes.iter().map(|x| x.describe()).unzip();
    HostRemedy { change: changes.join(", and "), option: options.join(", "), saved_bytes }
}

/// The numbers of equal parts that `rows` can be cut into, beyond `parts`. Each is at least twice
/// the one before.
pub(crate) fn finer_parts(rows: usize, parts: usize) -> impl Iterator<Item = usize> {
    let next = move |&parts: &usize| (2 * parts..=rows).find(|&x| rows.is_multiple_of(x));
    std::iter::successors(Some(parts), next).skip(1)
}
