//! Prepared weights, of which all the plans of one engine share one copy.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;
use tremula_base::{Buffer, Digest, ForkSafeMutex, Result, interrupt, memory};
use tremula_compiler::Weight;
use tremula_kernels::{Context, Serial};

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
        for (key, buffer) in obtain_all(missing, context, cache)? {
            known.insert(key, Arc::downgrade(&buffer));
            held.insert(key, buffer);
        }
        Ok(keys.iter().map(|key| held[key].clone()).collect())
    }
}

/// Weights that are made from the same elements, with their keys.
type Family<'a> = Vec<(Digest, &'a Weight)>;

/// Gives each thread whole families, so that reads, page faults, checksums and writes all overlap.
/// All the threads work on one that is too large to be shared out so.
///
/// The largest go first: the threads then finish together, and the largest temporary copies are
/// gone before memory fills.
fn obtain_all(
    missing: FxHashMap<Digest, &Weight>,
    context @ Context { target, threads }: Context,
    cache: Option<&Cache>,
) -> Result<Vec<(Digest, Arc<Buffer>)>> {
    let size = |family: &Family| {
        family.iter().map(|(_, weight)| weight.size(target)).fold(0, usize::saturating_add)
    };
    let mut families: FxHashMap<Digest, Family> = FxHashMap::default();
    for (key, weight) in missing {
        families.entry(weight.source()).or_default().push((key, weight));
    }
    let mut families: Vec<Family> = families.into_values().collect();
    families.sort_by_cached_key(|family| (Reverse(size(family)), family[0].1.source()));
    let bytes = families.iter().map(size).fold(0, usize::saturating_add);
    memory::require_room(bytes, "the model's weights")?;

    let large = families.partition_point(|family| size(family) > bytes / threads.count());
    let mut obtained = Vec::new();
    for family in families.drain(..large) {
        obtained.extend(obtain(&family, context, cache)?);
    }
    let tasks: Vec<_> = families.into_iter().map(|family| (family, OnceLock::new())).collect();
    let next = AtomicUsize::new(0);
    threads.run(threads.count().min(tasks.len()), &|_| {
        while let Some((family, outcome)) = tasks.get(next.fetch_add(1, Relaxed)) {
            let alone = Context { target, threads: &Serial };
            if outcome.get_or_init(|| obtain(family, alone, cache)).is_err() {
                next.store(tasks.len(), Relaxed);
            }
        }
    });
    for outcome in tasks.into_iter().filter_map(|(_, outcome)| outcome.into_inner()) {
        obtained.extend(outcome?);
    }
    Ok(obtained)
}

fn obtain(
    family: &Family,
    context: Context,
    cache: Option<&Cache>,
) -> Result<Vec<(Digest, Arc<Buffer>)>> {
    let mut elements = None;
    let obtain = |&(key, weight): &(Digest, &Weight)| {
        interrupt::check()?;
        let cache = cache.filter(|_| weight.is_worth_storing());
        if let Some(stored) = cache.and_then(|x| x.load_weight(key, weight.size(context.target))) {
            return Ok((key, Arc::new(stored)));
        }
        let prepared = weight.prepare_sharing(&mut elements, context)?;
        if let Some(cache) = cache {
            cache.store_weight(key, &prepared);
        }
        Ok((key, prepared))
    };
    family.iter().map(obtain).collect()
}
