//! Prepared weights, of which all the plans of one engine share one copy.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;
use tremula_base::{Buffer, Digest, ForkSafeMutex, Result, interrupt, memory};
use tremula_compiler::Weight;
use tremula_kernels::{Context, Serial, Target};

use crate::cache::Cache;

/// Knows each weight for as long as some executable holds it.
#[derive(Default)]
pub(crate) struct WeightStore(ForkSafeMutex<FxHashMap<Digest, Weak<Buffer>>>);

impl WeightStore {
    /// The contents of `weights`: from memory, or else from the cache, or else prepared.
    pub fn fetch(
        &self,
        weights: &[Weight],
        context: Context,
        cache: Option<&Cache>,
    ) -> Result<Vec<Arc<Buffer>>> {
        let keys: Vec<Digest> = weights.iter().map(|weight| weight.key(context.target)).collect();
        // Held throughout, so that threads with new shapes do not each prepare the whole model.
        let mut known = self.0.lock_or_start_afresh();
        known.retain(|_, buffer| buffer.strong_count() > 0);
        let (mut held, mut missing) = (FxHashMap::default(), FxHashMap::default());
        for (&key, weight) in keys.iter().zip(weights) {
            match known.get(&key).and_then(Weak::upgrade) {
                Some(buffer) => _ = held.insert(key, buffer),
                None => _ = missing.insert(key, weight),
            }
        }
        for (key, buffer) in obtain_all(missing.into_iter().collect(), context, cache)? {
            known.insert(key, Arc::downgrade(&buffer));
            held.insert(key, buffer);
        }
        Ok(keys.iter().map(|key| held[key].clone()).collect())
    }
}

/// Gives each thread whole weights, so that reads, page faults, checksums and writes all overlap.
///
/// The largest go first: the threads then finish together, and the largest temporary copies are
/// gone before memory fills.
fn obtain_all(
    mut missing: Vec<(Digest, &Weight)>,
    Context { target, threads }: Context,
    cache: Option<&Cache>,
) -> Result<Vec<(Digest, Arc<Buffer>)>> {
    let bytes =
        missing.iter().map(|(_, weight)| weight.size(target)).fold(0, usize::saturating_add);
    memory::require_room(bytes, "the model's weights")?;
    missing.sort_by_cached_key(|&(key, weight)| (Reverse(weight.size(target)), key));
    let tasks: Vec<_> = missing.into_iter().map(|task| (task, OnceLock::new())).collect();
    let next = AtomicUsize::new(0);
    threads.run(threads.count().min(tasks.len()), &|_| {
        while let Some(((key, weight), outcome)) = tasks.get(next.fetch_add(1, Relaxed)) {
            if outcome.get_or_init(|| obtain(*key, weight, target, cache)).is_err() {
                next.store(tasks.len(), Relaxed);
            }
        }
    });
    let outcomes = tasks
        .into_iter()
        .filter_map(|((key, _), outcome)| Some(outcome.into_inner()?.map(|buffer| (key, buffer))));
    outcomes.collect()
}

fn obtain(
    key: Digest,
    weight: &Weight,
    target: Target,
    cache: Option<&Cache>,
) -> Result<Arc<Buffer>> {
    interrupt::check()?;
    let cache = cache.filter(|_| weight.is_worth_storing());
    if let Some(stored) = cache.and_then(|cache| cache.load_weight(key, weight.size(target))) {
        return Ok(Arc::new(stored));
    }
    let prepared = weight.prepare(Context { target, threads: &Serial })?;
    if let Some(cache) = cache {
        cache.store_weight(key, &prepared);
    }
    Ok(prepared)
}
