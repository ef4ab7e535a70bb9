//! The memory planner: decides which buffers share storage, and where in the frame each lies.
//!
//! Lowering copies wherever a value is overwritten or handed over. Here a copy is dropped if its
//! source is not read again, and an elementwise step overwrites an input that it is the last to
//! read. So an updated variable stays where it is, and an output is computed in its final place.

use rustc_hash::FxHashMap;
use tremula_ir::Buffer;
use tremula_kernels::Kernel;
use tremula_runtime::{Action, Operand, Place, Step, Temporary};

use super::packing::{Block, pack};

/// Step `i` reads and writes at time `2i + 1`, except that a whole copy writes just after that.
type Time = usize;

const fn time_of(step: usize) -> Time {
    2 * step + 1
}

/// Storage that steps refer to before it has a place.
#[derive(Clone, Copy)]
pub(super) struct VirtualBuffer {
    bytes: usize,
    /// The parameter that it must be, if any.
    home: Option<usize>,
    is_writable: bool,
    /// The first and the last time at which its contents matter.
    life: (Time, Time),
}

impl VirtualBuffer {
    pub(super) fn temporary(bytes: usize) -> Self {
        Self { bytes, home: None, is_writable: true, life: (Time::MAX, 0) }
    }

    /// What a parameter holds when the segment starts.
    pub(super) fn incoming(bytes: usize, parameter: usize, is_writable: bool) -> Self {
        Self { bytes, home: Some(parameter), is_writable, life: (0, 0) }
    }

    /// What a parameter must hold when it ends.
    pub(super) fn outgoing(bytes: usize, parameter: usize) -> Self {
        Self { bytes, home: Some(parameter), is_writable: true, life: (Time::MAX, Time::MAX) }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The parameter, if this is what one holds when the segment starts.
    pub(super) fn comes_in(&self) -> Option<usize> {
        self.home.filter(|_| self.life.0 == 0)
    }

    /// The parameter, if this is what one holds when the segment ends.
    pub(super) fn goes_out(&self) -> Option<usize> {
        self.home.filter(|_| self.life.1 == Time::MAX)
    }

    /// Whether it is the old value of something that the segment updates.
    pub(super) fn is_state(&self) -> bool {
        self.is_writable && self.comes_in().is_some()
    }
}

/// The steps that remain, with real places for their virtual buffers, and the frame's size and
/// contents.
pub(super) fn place(
    steps: Vec<Step>,
    buffers: &[VirtualBuffer],
) -> (Vec<Step>, usize, Vec<Temporary>) {
    let (mut sharing, remains) = share(&steps.iter().collect::<Vec<_>>(), buffers);
    let blocks = sharing.blocks();
    let (offsets, frame_size) = pack(&blocks, buffers.len());
    let counts =
        steps.iter().zip(&remains).map(|(step, &stays)| stays && !step.operands.is_empty());
    let temporaries = temporaries(&blocks, &offsets, counts);
    let mut steps: Vec<Step> =
        steps.into_iter().zip(remains).filter(|x| x.1).map(|x| x.0).collect();
    for operand in steps.iter_mut().flat_map(|step| &mut step.operands) {
        if let Some(owner) = buffer_of(operand).map(|buffer| sharing.owner(buffer)) {
            operand.place =
                sharing.buffers[owner].home.map_or(Place::Frame(offsets[owner]), Place::Parameter);
        }
    }
    (steps, frame_size, temporaries)
}

/// `counts` says of each step whether it is one of those that a [`Temporary`] counts.
fn temporaries(
    blocks: &[Block],
    offsets: &[usize],
    counts: impl Iterator<Item = bool>,
) -> Vec<Temporary> {
    let mut before = vec![0];
    counts.for_each(|counts| before.push(before[before.len() - 1] + usize::from(counts)));
    let temporary = |block: &Block| Temporary {
        offset: offsets[block.index],
        bytes: block.size,
        steps: before[block.first]..before[block.last + 1],
    };
    blocks.iter().map(temporary).filter(|x| x.bytes > 0 && !x.steps.is_empty()).collect()
}

/// The size of the frame that [`place`] would give.
pub(super) fn frame_size(steps: &[&Step], buffers: &[VirtualBuffer]) -> usize {
    pack(&share(steps, buffers).0.blocks(), buffers.len()).1
}

/// Which buffers share storage, and for each step whether it still has something to do.
fn share(steps: &[&Step], buffers: &[VirtualBuffer]) -> (Sharing, Vec<bool>) {
    let mut sharing = Sharing::new(steps, buffers);
    let mut timed: Vec<(&Step, usize)> = steps.iter().copied().zip(0..).collect();
    // Copies first, so that working in place never takes a value away from where it is wanted.
    timed.retain(|&(step, index)| !sharing.drops_copy(step, time_of(index)));
    let destinations = sharing.destinations(timed.iter().map(|(step, _)| *step));
    let mut remains = vec![false; steps.len()];
    for (step, index) in timed {
        sharing.work_in_place(step, time_of(index), &destinations);
        remains[index] = !sharing.drops_copy(step, time_of(index));
    }
    (sharing, remains)
}

pub(super) fn buffer_of(operand: &Operand) -> Option<usize> {
    if let Place::Frame(buffer) = operand.place { Some(buffer) } else { None }
}

/// The source and the target, if `step` copies the whole of one buffer to another like it.
pub(super) fn whole_copy(step: &Step, buffers: &[VirtualBuffer]) -> Option<(usize, usize)> {
    matches!(step.action, Action::Kernel(Kernel::Copy))
        .then(|| coincide(&step.operands[0], &step.operands[1], buffers))?
}

/// The two buffers, if the operands cover them whole and element for element.
fn coincide(a: &Operand, b: &Operand, buffers: &[VirtualBuffer]) -> Option<(usize, usize)> {
    let whole = |x: &Operand| {
        buffer_of(x).filter(|&buffer| x.layout.count() * x.dtype.size() == buffers[buffer].bytes)
    };
    (a.layout == b.layout && a.dtype.size() == b.dtype.size()).then(|| whole(a).zip(whole(b)))?
}

/// Sets of buffers that share storage. Each is described by the entry of its owner.
struct Sharing {
    buffers: Vec<VirtualBuffer>,
    parents: Vec<usize>,
    /// For each parameter, the buffers that must be in it.
    residents: FxHashMap<usize, Vec<usize>>,
}

impl Sharing {
    fn new(steps: &[&Step], buffers: &[VirtualBuffer]) -> Self {
        let mut sharing = Self {
            buffers: buffers.to_vec(),
            parents: (0..buffers.len()).collect(),
            residents: FxHashMap::default(),
        };
        for (index, home) in
            buffers.iter().enumerate().filter_map(|(index, buffer)| Some((index, buffer.home?)))
        {
            sharing.residents.entry(home).or_default().push(index);
        }
        for (index, step) in steps.iter().enumerate() {
            let late = whole_copy(step, buffers).map(|(_, target)| target);
            for buffer in step.operands.iter().filter_map(buffer_of) {
                let (time, life) = (
                    time_of(index) + usize::from(late == Some(buffer)),
                    &mut sharing.buffers[buffer].life,
                );
                *life = (life.0.min(time), life.1.max(time));
            }
        }
        sharing
    }

    fn owner(&mut self, mut buffer: usize) -> usize {
        while self.parents[buffer] != buffer {
            self.parents[buffer] = self.parents[self.parents[buffer]];
            buffer = self.parents[buffer];
        }
        buffer
    }

    /// Has a copy's target take over its source if it can, which leaves the copy nothing to do.
    fn drops_copy(&mut self, step: &Step, time: Time) -> bool {
        whole_copy(step, &self.buffers)
            .is_some_and(|(source, target)| self.join((source, time), (target, time + 1)))
    }

    /// For each owner that one of `steps` copies to a parameter, that parameter.
    fn destinations<'s>(
        &mut self,
        steps: impl Iterator<Item = &'s Step>,
    ) -> FxHashMap<usize, usize> {
        let mut destinations = FxHashMap::default();
        for (source, target) in
            steps.filter_map(|step| whole_copy(step, &self.buffers)).collect::<Vec<_>>()
        {
            destinations.extend(self.home(target).map(|home| (self.owner(source), home)));
        }
        destinations
    }

    fn home(&mut self, buffer: usize) -> Option<usize> {
        let owner = self.owner(buffer);
        self.buffers[owner].home
    }

    /// Has the outputs of an elementwise step take over inputs, where they can.
    fn work_in_place(&mut self, step: &Step, time: Time, destinations: &FxHashMap<usize, usize>) {
        let Action::Kernel(kernel @ Kernel::Map(_)) = &step.action else { return };
        let (inputs, outputs) = step.operands.split_at(step.operands.len() - kernel.output_count());
        let is_read_one_way = |input: &&Operand| {
            inputs.iter().all(|other| other.place != input.place || other.layout == input.layout)
        };
        let pairs = inputs
            .iter()
            .filter(is_read_one_way)
            .flat_map(|input| outputs.iter().map(move |output| (input, output)));
        let mut candidates: Vec<_> =
            pairs.filter_map(|(input, output)| coincide(input, output, &self.buffers)).collect();
        // First a variable's new value over its old one. Then anything over a variable, since a
        // later step may make the new value from it.
        candidates.sort_by_cached_key(|&(input, output)| {
            let (home, wanted) = (self.home(input), destinations.get(&self.owner(output)).copied());
            (home.is_none() || home != wanted, home.is_none())
        });
        candidates
            .into_iter()
            .for_each(|(input, output)| _ = self.join((input, time), (output, time)));
    }

    /// Has one buffer take over the storage of another, if they end and start at the given times.
    fn join(&mut self, (earlier, end): (usize, Time), (later, start): (usize, Time)) -> bool {
        let (earlier, later) = (self.owner(earlier), self.owner(later));
        let (first, second) = (self.buffers[earlier], self.buffers[later]);
        let joined = VirtualBuffer {
            home: first.home.or(second.home),
            life: (first.life.0, second.life.1),
            ..first
        };
        let meet = first.is_writable && first.life.1 == end && second.life.0 == start;
        if !meet || (second.home.is_some() && second.home != joined.home) {
            return false;
        }
        for resident in joined.home.map(|home| self.residents[&home].clone()).unwrap_or_default() {
            let other = self.owner(resident);
            let life = self.buffers[other].life;
            if other != earlier
                && other != later
                && life.0 <= joined.life.1
                && joined.life.0 <= life.1
            {
                return false;
            }
        }
        self.parents[later] = earlier;
        self.buffers[earlier] = joined;
        true
    }

    /// One for each owner that is not a parameter.
    fn blocks(&self) -> Vec<Block> {
        // A buffer is held for the whole of each step that it takes part in.
        let step = |time: Time| time.saturating_sub(1) / 2;
        let block = |(index, buffer): (usize, &VirtualBuffer)| {
            let (first, last) = buffer.life;
            let is_placed = self.parents[index] == index && buffer.home.is_none() && first <= last;
            let size = buffer.bytes.next_multiple_of(Buffer::ALIGNMENT);
            is_placed.then_some(Block { index, size, first: step(first), last: step(last) })
        };
        self.buffers.iter().enumerate().filter_map(block).collect()
    }
}
