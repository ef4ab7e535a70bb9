//! The plans that a session or a trainer keeps: one for each signature that it has met lately.

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard};

use tremula_base::{ForkSafeMutex, Type};
use tremula_onnx::Given;

/// Enough for every length of a short text. A plan holds no weights of its own but small ones.
const CAPACITY: usize = 256;

/// What a plan was made for: the inputs' names and types, and the elements that decide shapes.
#[derive(PartialEq)]
pub(crate) struct Signature(Vec<(String, Type, Option<Vec<u8>>)>);

impl Signature {
    /// The signature of `given`, with the elements of the inputs at the positions `baked`.
    pub fn new(given: &[Given], baked: &[usize]) -> Self {
        let entry = |(position, input): (usize, &Given)| {
            let elements = input.bytes.filter(|_| baked.contains(&position));
            (input.name.to_owned(), input.ty.clone(), elements.map(<[u8]>::to_vec))
        };
        Self(given.iter().enumerate().map(entry).collect())
    }

    fn matches(&self, given: &[Given]) -> bool {
        self.0.len() == given.len()
            && self.0.iter().zip(given).all(|((name, ty, elements), input)| {
                let has_elements = elements.is_none() || elements.as_deref() == input.bytes;
                ty == input.ty && name == input.name && has_elements
            })
    }
}

/// The most recently used plan comes first, so a repeated signature costs one comparison.
pub(crate) struct Plans<P>(ForkSafeMutex<VecDeque<(Signature, Arc<P>)>>);

impl<P> Default for Plans<P> {
    fn default() -> Self {
        Self(ForkSafeMutex::default())
    }
}

impl<P> Plans<P> {
    pub fn find(&self, given: &[Given]) -> Option<Arc<P>> {
        let mut plans = self.lock();
        let position = plans.iter().position(|(signature, _)| signature.matches(given))?;
        let found = plans.remove(position)?;
        let plan = found.1.clone();
        plans.push_front(found);
        Some(plan)
    }

    /// Evicts only once `plan` holds its weights, so that those it shares stay in memory.
    pub fn insert(&self, signature: Signature, plan: Arc<P>) {
        let mut plans = self.lock();
        // Another thread may have compiled the same meanwhile.
        plans.retain(|(other, _)| *other != signature);
        plans.push_front((signature, plan));
        plans.truncate(CAPACITY);
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(Signature, Arc<P>)>> {
        self.0.lock_or_start_afresh()
    }
}
