//! From a user's optimizer to the transform's: its rule, its groups and the numbers of each step.

use std::collections::BTreeMap;

use tremula_base::{DType, Error, Result, Tensor};
use tremula_train::{
    self as train, AutomaticScaling, Clipping, Decay, Group, LossScaling, Rule, Settings, Velocity,
};

use super::Optimizer;
use super::optimizer::{Algorithm, Description};
use super::pattern::{matches, require_match};
use crate::LossScale;

/// Where an automatic loss scale starts, as in PyTorch.
const FIRST_AUTOMATIC_SCALE: f64 = 65536.0;

/// An optimizer that is bound to the weights of one model.
pub(super) struct Rules {
    pub optimizer: Optimizer,
    /// What programs are made for, with the peak learning rates.
    pub lowered: train::Optimizer,
    /// Whether every rate is 0 for now.
    pub holds_weights: bool,
    /// `lowered` with the rates of a step.
    scheduled: train::Optimizer,
    /// The factor on the rates in the last step, and that step's numbers.
    latest: Option<(f64, Tensor)>,
}

impl Rules {
    pub fn new(
        optimizer: Optimizer,
        weights: &[String],
        loss_scale: LossScale,
        state_dtype: DType,
    ) -> Result<Self> {
        let own = &optimizer.0;
        own.check()?;
        let is_decoupled = matches!(own.algorithm, Algorithm::AdamW | Algorithm::Lamb);
        let decay = if is_decoupled { Decay::Decoupled } else { Decay::L2 };
        let clipping = own.clip_norm.map(|max_norm| Clipping { weights: None, max_norm });
        let (loss_scaling, loss_scale) = match loss_scale {
            LossScale::Fixed(1.0) => (LossScaling::None, 1.0),
            LossScale::Fixed(scale) => (LossScaling::Fixed, scale),
            LossScale::Auto => {
                (LossScaling::Automatic(AutomaticScaling::default()), FIRST_AUTOMATIC_SCALE)
            }
        };
        let lowered = train::Optimizer {
            groups: groups(own, weights)?,
            clipping: clipping.into_iter().collect(),
            loss_scaling,
            loss_scale,
            accumulator_dtype: Some(state_dtype),
            state_dtypes: [Some(state_dtype); 3],
            ..train::Optimizer::new(rule(own), decay, settings(own))
        };
        lowered.hyper_parameters()?;
        let scheduled = lowered.clone();
        Ok(Self { optimizer, lowered, holds_weights: false, scheduled, latest: None })
    }

    /// Fails unless `other` differs only in numbers that a compiled step is given.
    pub fn require_same_program(&self, other: &Self) -> Result<()> {
        let (own, new) = (&self.lowered, &other.lowered);
        let (algorithm, new_algorithm) = (self.optimizer.0.algorithm, other.optimizer.0.algorithm);
        let (groups, new_groups) = (own.groups.iter(), new.groups.iter());
        let difference = if algorithm != new_algorithm {
            format!("it is {new_algorithm}, not {algorithm}")
        } else if own.rule != new.rule {
            "momentum, nesterov or centered is switched on or off".to_owned()
        } else if own.clipping.len() != new.clipping.len() {
            "clip_norm is switched on or off".to_owned()
        } else if !groups.map(|group| &group.weights).eq(new_groups.map(|group| &group.weights)) {
            "its overrides choose other weights".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::input(format!("the optimizer does not fit this trainer: {difference}")))
    }

    /// The last input of the step that follows `steps` earlier ones.
    pub fn numbers_at(&mut self, steps: u64) -> Result<Tensor> {
        let factor = if self.holds_weights { 0.0 } else { self.factor_at(steps) };
        if let Some((_, numbers)) = self.latest.as_ref().filter(|(last, _)| *last == factor) {
            return Ok(numbers.clone());
        }
        self.scheduled.settings.learning_rate = self.lowered.settings.learning_rate * factor;
        for (group, at_peak) in self.scheduled.groups.iter_mut().zip(&self.lowered.groups) {
            group.settings.learning_rate = at_peak.settings.learning_rate * factor;
        }
        Ok(self.latest.insert((factor, self.scheduled.hyper_parameters()?)).1.clone())
    }

    pub fn factor_at(&self, steps: u64) -> f64 {
        let own = &self.optimizer.0;
        own.lr.factor(steps) / (1.0 + own.get("lr_decay") * steps as f64)
    }

    /// PyTorch's name for each slot of state.
    pub fn slot_names(&self) -> [&'static str; 3] {
        match self.optimizer.0.algorithm {
            Algorithm::Sgd => ["momentum_buffer", "", ""],
            Algorithm::Adam | Algorithm::AdamW | Algorithm::Lamb => ["exp_avg", "exp_avg_sq", ""],
            Algorithm::AdaMax => ["exp_avg", "exp_inf", ""],
            Algorithm::RmsProp => ["square_avg", "grad_avg", "momentum_buffer"],
            Algorithm::AdaGrad => ["sum", "", ""],
            Algorithm::AdaDelta => ["square_avg", "acc_delta", ""],
        }
    }
}

fn rule(own: &Description) -> Rule {
    let is_on = |name| own.get(name) != 0.0;
    match own.algorithm {
        Algorithm::Sgd => Rule::Sgd {
            velocity: if is_on("momentum") { Velocity::UndampedFirst } else { Velocity::None },
            nesterov: is_on("nesterov"),
        },
        Algorithm::Adam | Algorithm::AdamW => Rule::Adam { bias_correction: true },
        Algorithm::AdaMax => Rule::AdaMax { bias_correction: true, eps_in_max: true },
        Algorithm::Lamb => Rule::Lamb { bias_correction: true },
        Algorithm::RmsProp => Rule::RmsProp {
            centred: is_on("centered"),
            momentum: is_on("momentum"),
            tf_variant: false,
        },
        Algorithm::AdaGrad => Rule::AdaGrad { momentum: false },
        Algorithm::AdaDelta => Rule::AdaDelta { momentum: false },
    }
}

fn settings(own: &Description) -> Settings {
    let momentum = own.get("momentum");
    Settings {
        learning_rate: own.lr.peak,
        weight_decay: own.get("weight_decay"),
        momentum,
        // PyTorch dampens only what enters a velocity.
        dampening: if momentum == 0.0 { 0.0 } else { own.get("dampening") },
        beta1: own.get("beta1"),
        beta2: own.get(match own.algorithm {
            Algorithm::RmsProp => "alpha",
            Algorithm::AdaDelta => "rho",
            _ => "beta2",
        }),
        eps: own.get("eps"),
        ..Settings::default()
    }
}

/// One group for each set of overrides that some weight matches.
fn groups(own: &Description, weights: &[String]) -> Result<Vec<Group>> {
    own.overrides.iter().try_for_each(|x| require_match("overrides", &x.pattern, weights))?;
    let mut members: BTreeMap<Vec<usize>, Vec<String>> = BTreeMap::new();
    for weight in weights {
        let applies = |&index: &usize| matches(&own.overrides[index].pattern, weight);
        let applying = (0..own.overrides.len()).filter(applies).collect();
        members.entry(applying).or_default().push(weight.clone());
    }
    members.remove(&Vec::new());
    let group = |(applying, weights): (Vec<usize>, _)| {
        let mut settings = settings(own);
        for change in applying.into_iter().map(|index| &own.overrides[index]) {
            settings.learning_rate = change.lr_at(own.lr.peak).unwrap_or(settings.learning_rate);
            settings.weight_decay = change.weight_decay.unwrap_or(settings.weight_decay);
        }
        Group { weights, rule: rule(own), settings }
    };
    Ok(members.into_iter().map(group).collect())
}
