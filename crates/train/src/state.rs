//! The memory that holds a step's variables between runs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::process;

use tremula_ir::{Buffer, Error, Result, Tensor, TensorRef};
use tremula_runtime::Site;

use crate::Variable;
use crate::variable::{Initial, position};

/// The variables of each of the process's replicas. Every plan with the same ones can run on it.
///
/// Reading and writing deal in whole tensors as the model sees them, however they are stored.
pub struct State {
    variables: Vec<Variable>,
    /// Those of the first replica, then those of the next.
    buffers: Vec<Buffer>,
    replicas: Range<usize>,
    site: Site,
    /// The process that made it.
    owner: u32,
}

impl State {
    /// The variables of one replica at their initial values, with the given random seed.
    pub fn new(variables: &[Variable], seed: u64) -> Result<Self> {
        Self::placed(variables, seed, 1, &Site::default())
    }

    /// The same for the process's share of a job's `replicas`.
    pub fn placed(variables: &[Variable], seed: u64, replicas: usize, site: &Site) -> Result<Self> {
        let replicas = site.local_replicas(replicas)?;
        let allocate = |variable: &Variable| match variable.stored_type().bytes() {
            bytes if variable.off_chip => site.off_chip(bytes),
            bytes => Buffer::zeroed(bytes),
        };
        let buffers =
            replicas.clone().flat_map(|_| variables).map(allocate).collect::<Result<_>>()?;
        let (site, owner) = (site.clone(), process::id());
        let mut state = Self { variables: variables.to_vec(), buffers, replicas, site, owner };
        for (index, variable) in variables.iter().enumerate() {
            if variable.name == Variable::SEED {
                state.write_bytes(index, &seed.to_le_bytes())?;
            } else if !matches!(variable.initial, Initial::Filled(0.0)) {
                state.write_bytes(index, variable.initial_value()?.as_bytes())?;
            }
        }
        Ok(state)
    }

    /// The variables, in the order of the program's.
    pub fn variables(&self) -> &[Variable] {
        &self.variables
    }

    /// The replicas of this process.
    pub fn replicas(&self) -> Range<usize> {
        self.replicas.clone()
    }

    /// Fails in a forked child if there may be mapped files. It shares those with its parent, so
    /// each would change the other's numbers.
    pub fn require_own(&self) -> Result<()> {
        if self.site.offload_dir.is_some() && self.owner != process::id() {
            let problem = "a forked process cannot use tensors that its parent offloaded to files";
            return Err(Error::input(problem).hint("load the model after forking"));
        }
        Ok(())
    }

    /// What a run binds as its variables, once [`require_own`](Self::require_own) has passed.
    pub fn buffers(&mut self) -> &mut [Buffer] {
        &mut self.buffers
    }

    /// Variable `index` as it is stored by the process's replica number `replica`.
    pub fn stored(&mut self, replica: usize, index: usize) -> Result<&mut [u8]> {
        self.require_own()?;
        if replica >= self.replicas.len() || index >= self.variables.len() {
            return Err(Error::input(format!("replica {replica} has no variable {index}")));
        }
        Ok(&mut self.buffers[replica * self.variables.len() + index])
    }

    /// Fails unless a step with `variables` can run on this state.
    pub fn require_same(&self, variables: &[Variable]) -> Result<()> {
        let key = |x: &Variable| (x.name.clone(), x.ty.clone(), x.channels_last, x.shards);
        match self.variables.iter().map(key).eq(variables.iter().map(key)) {
            true => Ok(()),
            false => Err(Error::input("the model trains other weights for inputs of this shape")),
        }
    }

    /// Takes on `variables` in the memory that it has, if they differ from its own in nothing but
    /// the order of their elements. Returns whether they did. A failure loses no value.
    pub fn reorder(&mut self, variables: &[Variable]) -> Result<bool> {
        let key = |x: &Variable| (x.name.clone(), x.ty.clone(), x.shards, x.off_chip);
        if !self.variables.iter().map(key).eq(variables.iter().map(key)) {
            return Ok(false);
        }
        for (index, new) in variables.iter().enumerate() {
            let is_moved = new.channels_last != self.variables[index].channels_last;
            let value = is_moved.then(|| self.read(&new.name)).transpose()?;
            let old = std::mem::replace(&mut self.variables[index], new.clone());
            let written = value.map_or(Ok(()), |value| self.write_bytes(index, value.as_bytes()));
            written.inspect_err(|_| self.variables[index] = old)?;
        }
        Ok(true)
    }

    /// A copy of a variable: see [`read_bytes`](Self::read_bytes).
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let index = position(&self.variables, name)?;
        let ty = self.variables[index].ty.clone();
        let mut logical = Buffer::zeroed(ty.bytes())?;
        self.read_bytes(index, &mut logical)?;
        Tensor::from_buffer(ty, logical)
    }

    /// Copies variable `index` from the process's first replica, or gathers it from its shards.
    /// If those lie in several processes, all must read it together.
    pub fn read_bytes(&self, index: usize, logical: &mut [u8]) -> Result<()> {
        let variable = self.variable(index)?;
        if variable.shards == 1 {
            return variable.load(&self.buffers[index], logical);
        }
        let own = self.buffers.iter().skip(index).step_by(self.variables.len());
        let mut shards = own.map(|shard| &**shard).collect::<Vec<_>>().concat();
        let is_split = !self.replicas.len().is_multiple_of(variable.shards);
        if let Some(network) = self.site.network.as_ref().filter(|_| is_split) {
            let mut purpose = DefaultHasher::new();
            (&variable.name, shards.len()).hash(&mut purpose);
            let gathered = network.all_gather(purpose.finish(), &shards);
            shards =
                gathered.map_err(|x| x.hint("all processes must read sharded state together"))?;
        }
        variable.load(&shards[..variable.ty.bytes()], logical)
    }

    /// Overwrites a variable, on every replica of the process, with a tensor of its type.
    pub fn write(&mut self, name: &str, value: TensorRef) -> Result<()> {
        let index = position(&self.variables, name)?;
        let (variable, given) = (&self.variables[index], value.ty());
        if *given != variable.ty {
            return Err(Error::input(format!("{name:?} is {}, not {given}", variable.ty)));
        }
        self.write_bytes(index, value.as_bytes())
    }

    /// As [`write`](Self::write), for variable `index`.
    pub fn write_bytes(&mut self, index: usize, logical: &[u8]) -> Result<()> {
        let variable = self.variable(index)?.clone();
        let mut buffers = self.buffers.iter_mut().skip(index).step_by(self.variables.len());
        if variable.shards == 1 {
            return buffers.try_for_each(|buffer| variable.store(logical, buffer));
        }
        let shard = variable.stored_type().bytes();
        let mut padded = Buffer::zeroed(shard * variable.shards)?;
        variable.store(logical, &mut padded[..variable.ty.bytes()])?;
        for (buffer, replica) in buffers.zip(self.replicas.clone()) {
            buffer.copy_from_slice(&padded[replica % variable.shards * shard..][..shard]);
        }
        Ok(())
    }

    fn variable(&self, index: usize) -> Result<&Variable> {
        self.require_own()?;
        self.variables
            .get(index)
            .ok_or_else(|| Error::input(format!("there is no variable {index}")))
    }
}
