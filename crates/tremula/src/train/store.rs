//! The state of a trainer, under the names that users and checkpoints know.

use std::collections::{BTreeMap, HashSet};

use indexmap::IndexMap;
use tremula_base::{Buffer, DType, Error, Result, Scalar, Tensor, TensorRef, Type};
use tremula_runtime::Site;
use tremula_train::{Kind, State, Variable};

use super::pattern::some_of;
use crate::Tensors;

/// The entry of the optimizer's state that counts steps.
const STEP: &str = "step";

/// The part of the state that a name belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    /// Weights and running statistics.
    Model,
    Optimizer,
}

pub(super) struct Store {
    pub state: State,
    /// The number of replicas in the job, and where this process stands in it.
    place: (usize, Site),
    /// For each [`Part`], the variable behind each name.
    names: [IndexMap<String, Variable>; 2],
    /// The values of variables that the compiled step does without, for want of a gradient.
    dormant: BTreeMap<String, Tensor>,
    /// Copies of the variables that a step which fails may have changed, by position.
    backups: Vec<(usize, Buffer)>,
    /// Whether a step can fail after it has begun to update weights.
    fails_late: bool,
}

/// Values that have been checked, each with the name of its variable.
pub(super) struct Changes<'a>(Vec<(String, Value<'a>)>);

enum Value<'a> {
    Given(TensorRef<'a>),
    Converted(Tensor),
}

impl Value<'_> {
    fn view(&self) -> TensorRef<'_> {
        match self {
            Self::Given(value) => value.clone(),
            Self::Converted(value) => value.view(),
        }
    }
}

impl Store {
    pub fn new(
        variables: &[Variable],
        slots: [&str; 3],
        seed: u64,
        fails_late: bool,
        place: (usize, Site),
    ) -> Result<Self> {
        let is_scaled = variables.iter().any(|variable| variable.name == Variable::SCALE_FACTOR);
        let mut names = <[IndexMap<_, _>; 2]>::default();
        for variable in variables {
            let (part, name) = match (&variable.kind, variable.name.as_str()) {
                (Kind::Slot { weight, slot }, _) => {
                    (Part::Optimizer, format!("{weight}/{}", slots[*slot]))
                }
                (Kind::Bookkeeping, Variable::ITERATIONS) => (Part::Optimizer, STEP.into()),
                // Only an automatic loss scale skips updates, so that they are fewer than steps.
                (Kind::Bookkeeping, Variable::UPDATES) if is_scaled => {
                    (Part::Optimizer, "updates".into())
                }
                (Kind::Bookkeeping, Variable::SCALE_FACTOR) => {
                    (Part::Optimizer, "loss_scale_factor".into())
                }
                (Kind::Bookkeeping, Variable::SCALE_AGE) => {
                    (Part::Optimizer, "loss_scale_age".into())
                }
                (Kind::Bookkeeping, _) => continue,
                (_, name) => (Part::Model, name.to_owned()),
            };
            names[part as usize].insert(name, variable.clone());
        }
        let state = State::placed(variables, seed, place.0, &place.1)?;
        let backups = backups_for(&state, fails_late)?;
        Ok(Self { state, place, names, dormant: BTreeMap::new(), backups, fails_late })
    }

    /// Moves every value to the variables of a step that lays them out differently.
    pub fn adopt(&mut self, variables: &[Variable]) -> Result<()> {
        // A second copy of the state would be the peak of a model with small activations.
        if self.state.reorder(variables)? {
            return backups_for(&self.state, self.fails_late).map(|new| self.backups = new);
        }
        let mut state = State::placed(variables, 0, self.place.0, &self.place.1)?;
        let mut dormant = BTreeMap::new();
        let held = self.state.variables().iter().map(|variable| &variable.name);
        for name in held.chain(self.dormant.keys()) {
            let value = self.read_variable(name)?;
            match variables.iter().any(|variable| variable.name == *name) {
                true => state.write(name, value.view())?,
                false => _ = dormant.insert(name.clone(), value),
            }
        }
        self.backups = backups_for(&state, self.fails_late)?;
        (self.state, self.dormant) = (state, dormant);
        Ok(())
    }

    /// What a run on the process's first `replicas` binds.
    pub fn buffers(&mut self, replicas: usize) -> &mut [Buffer] {
        let count = replicas * self.state.variables().len();
        &mut self.state.buffers()[..count]
    }

    /// The names of the variables of `part`.
    pub fn names(&self, part: Part) -> Vec<String> {
        self.names[part as usize].values().map(|variable| variable.name.clone()).collect()
    }

    /// The size of `part` in all of the process's replicas.
    pub fn bytes(&self, part: Part) -> usize {
        let names: HashSet<_> = self.names(part).into_iter().collect();
        let held = self.state.variables().iter().filter(|x| names.contains(&x.name));
        let dormant = self.dormant.iter().filter(|(name, _)| names.contains(*name));
        held.map(|x| x.stored_type().bytes() * self.state.replicas().len())
            .chain(dormant.map(|(_, value)| value.as_bytes().len()))
            .sum()
    }

    pub fn backup_bytes(&self) -> usize {
        self.backups.iter().map(|(_, copy)| copy.len()).sum()
    }

    pub fn back_up(&mut self) {
        for (position, copy) in &mut self.backups {
            copy.copy_from_slice(&self.state.buffers()[*position]);
        }
    }

    pub fn restore(&mut self) {
        for (position, copy) in &self.backups {
            self.state.buffers()[*position].copy_from_slice(copy);
        }
    }

    pub fn read_variable(&self, name: &str) -> Result<Tensor> {
        self.dormant.get(name).cloned().map_or_else(|| self.state.read(name), Ok)
    }

    pub fn write_variable(&mut self, name: &str, value: TensorRef<'_>) -> Result<()> {
        match self.dormant.get_mut(name) {
            Some(dormant) => value.to_tensor().map(|value| *dormant = value),
            None => self.state.write(name, value),
        }
    }

    /// The number of steps that have been taken.
    pub fn steps(&self) -> Result<u64> {
        Ok(self.read_variable(Variable::ITERATIONS)?.get(0).to_i64() as u64)
    }

    pub fn read(&self, part: Part) -> Result<Tensors> {
        let read = |(name, variable): (&String, &Variable)| {
            Ok((name.clone(), self.read_variable(&variable.name)?))
        };
        self.names[part as usize].iter().map(read).collect()
    }

    /// Fails unless `given` has a value for every name of `part`.
    pub fn require_all(&self, part: Part, given: &[(&str, TensorRef<'_>)]) -> Result<()> {
        let is_missing = |name: &&String| given.iter().all(|(own, _)| own != name);
        let missing: Vec<_> = self.names[part as usize].keys().filter(is_missing).collect();
        match missing.is_empty() {
            true => Ok(()),
            false => Err(Error::input(format!("there is no value for {}", some_of(&missing)))),
        }
    }

    /// Checks new values for `part`, and changes nothing.
    pub fn prepare<'a>(&self, part: Part, given: &[(&str, TensorRef<'a>)]) -> Result<Changes<'a>> {
        let (names, mut changes) = (&self.names[part as usize], Vec::new());
        for (name, value) in given {
            let variable = names.get(*name).ok_or_else(|| {
                let known: Vec<_> = names.keys().collect();
                Error::input(format!("the trainer holds nothing called {name:?}"))
                    .hint(format!("it holds {}", some_of(&known)))
            })?;
            changes.push((variable.name.clone(), fitted(name, value, &variable.ty)?));
            if variable.name == Variable::ITERATIONS && !names.contains_key("updates") {
                changes.push((Variable::UPDATES.to_owned(), Value::Given(value.clone())));
            }
        }
        Ok(Changes(changes))
    }

    pub fn apply(&mut self, Changes(changes): Changes<'_>) -> Result<()> {
        changes.iter().try_for_each(|(name, value)| self.write_variable(name, value.view()))
    }
}

/// A step leaves weights and their state alone unless it is finite, or a trap stops it.
fn backups_for(state: &State, fails_late: bool) -> Result<Vec<(usize, Buffer)>> {
    let is_at_risk =
        |x: &Variable| fails_late || matches!(x.kind, Kind::Buffer | Kind::Bookkeeping);
    let variables = state.replicas().flat_map(|_| state.variables());
    let at_risk = variables.enumerate().filter(|(_, variable)| is_at_risk(variable));
    at_risk.map(|(position, x)| Ok((position, Buffer::zeroed(x.stored_type().bytes())?))).collect()
}

/// `value` as a tensor of type `ty`. Only float32 is converted, for a trainer in a narrow type.
fn fitted<'a>(name: &str, value: &TensorRef<'a>, ty: &Type) -> Result<Value<'a>> {
    let narrows = value.dtype() == DType::F32 && ty.dtype.computed_as() == DType::F32;
    if value.shape() != &ty.shape[..] || (value.dtype() != ty.dtype && !narrows) {
        return Err(Error::input(format!("{name:?} should be {ty}, not {}", value.ty())));
    }
    if ty.dtype.is_int() && Scalar::read(ty.dtype, value.as_bytes()).to_i64() < 0 {
        return Err(Error::input(format!("{name:?} cannot be negative")));
    }
    let fitted = match value.dtype() == ty.dtype {
        true => Value::Given(value.clone()),
        false => Value::Converted(converted(&value.to_tensor()?, ty.dtype)?),
    };
    match is_finite(&fitted.view()) {
        true => Ok(fitted),
        false => Err(Error::input(format!("{name:?} should be finite as {}", ty.dtype))),
    }
}

pub(super) fn converted(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor.clone());
    }
    Tensor::from_fn(tensor.ty().with_dtype(dtype), |index| Ok(tensor.get(index)))
}

/// Fails if `tensor` holds an infinity or NaN, so that a good file is not replaced by a useless one.
pub(super) fn require_finite(name: &str, tensor: &Tensor) -> Result<()> {
    match is_finite(&tensor.view()) {
        true => Ok(()),
        false => Err(Error::input(format!("{name:?} is no longer finite, so nothing is written"))
            .hint("training has diverged: go back to a checkpoint, and lower the learning rate")),
    }
}

fn is_finite(tensor: &TensorRef<'_>) -> bool {
    let (dtype, bytes) = (tensor.dtype(), tensor.as_bytes());
    if dtype == DType::F32 {
        // With no early exit, so that it is vectorised.
        return bytes
            .as_chunks()
            .0
            .iter()
            .fold(true, |all, &x| all & f32::from_le_bytes(x).is_finite());
    }
    bytes.chunks_exact(dtype.size()).all(|x| Scalar::read(dtype, x).to_f64().is_finite())
}
