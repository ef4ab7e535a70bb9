//! What runs plans, and the memory that it gives a run.

use tremula_base::{Buffer, Error, ForkSafeMutex, Result, Tensor, TensorRef, memory};
use tremula_kernels::{Context, Target, Threads};

use crate::code::Residence;
use crate::run::{Addresses, Frame, Run, Shared};
use crate::teams::Teams;
use crate::timing::Timers;
use crate::{Executable, Host, Parameter, Plan, Pool, Role, Site, Timing};

/// What one run reads and writes, other than the outputs that it returns.
///
/// Each list has the items of the process's first replica, then those of the next, and so on.
#[derive(Default)]
pub struct Bindings<'a> {
    /// One for each [`Role::Input`] of the main segment.
    pub inputs: &'a [TensorRef<'a>],
    /// One for each [`Role::State`] of the main segment.
    pub variables: &'a mut [Buffer],
    /// One for each of the plan's remote buffers: see [`Site::remote_buffers`].
    pub remote: &'a mut [Buffer],
    /// Needed if the plan has streams.
    pub host: Option<&'a mut dyn Host>,
    /// If given, each step is timed, and this is overwritten with the result.
    pub times: Option<&'a mut Timing>,
}

/// Threads, an instruction set and arenas, for any number of plans and of callers.
pub struct Runtime {
    pub(crate) teams: Teams,
    pub(crate) target: Target,
    site: Site,
    /// Enough for the runs that have been under way at the same time.
    pub(crate) arenas: Spares,
    /// What collectives send and receive.
    pub(crate) staging: Spares,
}

/// Buffers that are kept between runs.
#[derive(Default)]
pub(crate) struct Spares(ForkSafeMutex<Vec<Buffer>>);

impl Spares {
    pub(crate) fn take(&self, size: usize) -> Result<Buffer> {
        let idle = self.0.lock_or_start_afresh().pop();
        if let Some(spare) = idle.filter(|spare| spare.len() >= size) {
            return Ok(spare);
        }
        memory::require_room(size, "the temporary tensors of a run")?;
        // Room to spare costs nothing until it is touched, and growing shapes then seldom move.
        let padded = size + size / 4;
        let has_plenty = memory::require_room(padded.saturating_mul(2), "").is_ok();
        Buffer::zeroed(if has_plenty { padded } else { size })
    }

    pub(crate) fn give_back(&self, buffer: Buffer) {
        self.0.lock_or_start_afresh().push(buffer);
    }
}

impl Runtime {
    /// A runtime on `threads` threads, or on as many as the process may use.
    pub fn new(threads: Option<usize>, target: Target) -> Result<Self> {
        let (site, arenas, staging) = Default::default();
        Ok(Self { teams: Teams::new(Pool::shared(threads)?), target, site, arenas, staging })
    }

    /// The same runtime, as a part of a job.
    pub fn at(self, site: Site) -> Self {
        Self { site, ..self }
    }

    /// Where the runtime stands in its job.
    pub fn site(&self) -> &Site {
        &self.site
    }

    /// The instruction set and the threads.
    pub fn context(&self) -> Context<'_> {
        Context { target: self.target, threads: &*self.teams.pool }
    }

    /// Runs the main segment once on each of the process's replicas, and returns their outputs.
    ///
    /// If the run fails, variables may have been partly updated.
    pub fn run(&self, executable: &Executable, bindings: Bindings) -> Result<Vec<Tensor>> {
        let Bindings { inputs, variables, remote, host, times } = bindings;
        let (plan, main) = (executable.plan(), executable.plan().main());
        let replicas = self.site.local_replicas(plan.replicas)?;
        let output_types =
            || replicas.clone().flat_map(|_| main.parameters_with(Role::Output)).map(|x| &x.ty);
        let bytes = output_types().map(|ty| ty.bytes()).fold(0, usize::saturating_add);
        memory::require_room(bytes, "the outputs of a run")?;
        let outputs = output_types().map(|ty| Buffer::zeroed(ty.bytes()));
        let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
        let parameters = replicas.clone().flat_map(|_| &main.parameters);
        let parameters = bind(parameters, inputs, variables, &mut outputs)?;
        let remote = bind_remote(plan, replicas.len(), remote)?;

        let frame_size = main.frame_size.next_multiple_of(Buffer::ALIGNMENT);
        let mut arena = self.arenas.take(frame_size.saturating_mul(replicas.len()))?;
        let (start, count) = (arena.as_mut_ptr(), main.parameters.len());
        let frame = |(local, replica): (usize, usize)| Frame {
            replica,
            base: start.wrapping_add(local * frame_size),
            parameters: Addresses::from_slice(&parameters[local * count..][..count]),
            remote: &remote[local * plan.remote_buffers.len()..],
        };
        let frames: Vec<Frame> = replicas.clone().enumerate().map(frame).collect();
        let pool = &*self.teams.pool;
        let timers = times.is_some().then(|| Timers::new(plan, pool.count()));
        let code = Residence::new(&plan.code, replicas.len());
        let shared = Shared { runtime: self, executable, replicas: replicas.clone(), timers, code };
        let team = shared.timers.as_ref().map(|timers| timers.team(0, pool));
        let mut run = Run::new(&shared, pool, team.as_ref(), host);
        let outcome = run.segment(plan.segments.len() - 1, &frames);
        self.arenas.give_back(arena);
        if let Some((times, timers)) = times.zip(shared.timers) {
            *times = timers.finish();
        }
        outcome?;
        let outputs = output_types().zip(outputs);
        outputs.map(|(ty, data)| Tensor::from_buffer(ty.clone(), data)).collect()
    }
}

/// The address of each parameter, once it is known to be of the right type or size.
fn bind<'a>(
    parameters: impl Iterator<Item = &'a Parameter>,
    inputs: &[TensorRef],
    variables: &mut [Buffer],
    outputs: &mut [Buffer],
) -> Result<Addresses> {
    let (mut inputs, mut variables, mut outputs) =
        (inputs.iter(), variables.iter_mut(), outputs.iter_mut());
    let address = |Parameter { name, ty, role }: &Parameter| {
        let address = match role {
            Role::Input => {
                inputs.next().filter(|x| x.ty() == ty).map(|x| x.as_bytes().as_ptr().cast_mut())
            }
            Role::State => {
                variables.next().filter(|x| x.len() == ty.bytes()).map(|x| x.as_mut_ptr())
            }
            Role::Output => outputs.next().map(|x| x.as_mut_ptr()),
        };
        // An empty slice may start anywhere, but kernels take every address to be aligned.
        let aligned = |address| {
            if ty.count() == 0 { std::ptr::dangling_mut::<u64>().cast() } else { address }
        };
        address.map(aligned).ok_or_else(|| Error::input(format!("{name:?} needs a {ty} tensor")))
    };
    parameters.map(address).collect()
}

fn bind_remote(plan: &Plan, replicas: usize, remote: &mut [Buffer]) -> Result<Vec<*mut u8>> {
    let sizes = (0..replicas).flat_map(|_| &plan.remote_buffers).map(|buffer| buffer.bytes());
    match sizes.eq(remote.iter().map(|buffer| buffer.len())) {
        true => Ok(remote.iter_mut().map(|buffer| buffer.as_mut_ptr()).collect()),
        false => Err(Error::internal("the remote buffers are not those of the plan")),
    }
}
