//! What holds for a graph wherever it is cut.

use rustc_hash::{FxHashMap, FxHashSet};
use tremula_ir::Result;

use super::Place;
use crate::Model;
use crate::body::{Body, Slot, Step};
use crate::frame::{Frame, Value};
use crate::ops::DATA_DEPENDENT;

/// The nodes that a run needs, and how long their results live.
pub(super) struct Outline {
    /// The indices of the nodes that pieces are made of, in order.
    pub order: Vec<usize>,
    /// The node for each value that follows from constants alone. It is imported into every piece
    /// that reads the value, so that a weight stays a weight across a cut.
    deferred: FxHashMap<Slot, usize>,
    /// The last position that reads each value. That of an output is past the end.
    last_reads: FxHashMap<Slot, usize>,
}

impl Outline {
    pub fn new(model: &Model, body: &Body) -> Self {
        let needed = body.steps_towards(&body.outputs, |_| false);
        let needed: FxHashSet<*const Step> = needed.into_iter().map(std::ptr::from_ref).collect();
        // These are looked up by those who cannot import them.
        let captured = body.steps.iter().flat_map(Step::bodies).flat_map(|x| &x.captures);
        let exposed: FxHashSet<&Slot> = captured.chain(&body.outputs).collect();
        let inputs: FxHashSet<&Slot> = model.main.inputs.iter().collect();

        let (mut order, mut deferred, mut last_reads) =
            (Vec::new(), FxHashMap::default(), FxHashMap::default());
        for (index, step) in body.steps.iter().enumerate() {
            let is_constant = |slot: Slot| {
                deferred.contains_key(&slot)
                    || (model.constants[slot.0].is_some() && !inputs.contains(&slot))
            };
            let is_plain =
                step.bodies().next().is_none() && !step.is_random() && !step.has_effect();
            // Were it to fail in a piece, the node that reads it would be evaluated eagerly too.
            let needs_elements = DATA_DEPENDENT.iter().any(|operator| step.is(operator.name()));
            if is_plain
                && !needs_elements
                && step.reads().all(is_constant)
                && !step.writes().any(|x| exposed.contains(&x))
            {
                deferred.extend(step.writes().map(|slot| (slot, index)));
            } else if needed.contains(&std::ptr::from_ref(step)) {
                last_reads.extend(step.reads().map(|slot| (slot, order.len())));
                order.push(index);
            }
        }
        last_reads.extend(body.outputs.iter().map(|&slot| (slot, usize::MAX)));
        Self { order, deferred, last_reads }
    }

    /// Whether anything at or after `position` reads `slot`.
    pub fn is_read_from(&self, slot: Slot, position: usize) -> bool {
        self.last_reads.get(&slot).is_some_and(|&last| last >= position)
    }
}

impl<'a> Place<'a> {
    pub fn step(self, position: usize) -> &'a Step {
        &self.body.steps[self.outline.order[position]]
    }

    /// Imports the node at `position`. `outside` gives what it reads from before the cut, if the
    /// run has that.
    pub fn import(
        self,
        frame: &Frame<'_>,
        position: usize,
        outside: &mut dyn FnMut(Slot) -> Result<Option<Value>>,
    ) -> Result<()> {
        let mut pending = vec![self.step(position)];
        while let Some(&step) = pending.last() {
            let mut missing = step.reads().filter(|&slot| !frame.has(slot));
            if let Some(&index) = missing.find_map(|slot| self.outline.deferred.get(&slot)) {
                pending.push(&self.body.steps[index]);
                continue;
            }
            for slot in step.reads() {
                if let Some(value) =
                    (!frame.has(slot)).then(|| outside(slot)).transpose()?.flatten()
                {
                    frame.bind(slot, value);
                }
            }
            frame.import_step(step, Default::default())?;
            pending.pop();
        }
        Ok(())
    }

    /// The values that the nodes from the start to `end` leave to those after them.
    pub fn results(self, end: usize) -> impl Iterator<Item = Slot> {
        let written = (self.start..end).flat_map(move |position| self.step(position).writes());
        written.filter(move |&slot| self.outline.is_read_from(slot, end))
    }
}
