//! The options of `tremula train` that describe the trainer.

use clap::{Args, ValueEnum};
use tremula_base::{Error, Result};

use super::record::Record;
use crate::{
    LinearHead, Loss, LossScale, Optimizer, Options, Overflow, Pool, Precision, Schedule, Trap,
};

#[derive(Args)]
#[command(next_help_heading = "Loss")]
pub(super) struct LossChoice {
    /// What to lower
    #[arg(long, value_enum, ignore_case = true, default_value = "cross-entropy")]
    loss: LossName,
    /// The tensor that the loss reads [default: the only output]
    #[arg(long, value_name = "NAME")]
    output: Option<String>,
    /// The tensor of the data that the loss compares with [default: labels]
    #[arg(long, value_name = "NAME")]
    target: Option<String>,
    /// A label that counts for nothing
    #[arg(long, value_name = "LABEL", allow_negative_numbers = true)]
    ignore_index: Option<i64>,
    /// The axis of the classes [default: the last]
    #[arg(long, value_name = "AXIS", allow_negative_numbers = true)]
    class_axis: Option<i64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LossName {
    #[value(alias = "cross_entropy", alias = "crossentropy")]
    CrossEntropy,
    Mse,
    L1,
    /// Binary cross-entropy of logits
    Bce,
    /// Binary cross-entropy of probabilities
    #[value(alias = "bce_probabilities")]
    BceProbabilities,
    /// A scalar that the model computes
    Output,
}

impl LossChoice {
    /// The loss, for a model that has `outputs`.
    pub fn loss(&self, outputs: &[&str]) -> Result<Loss> {
        let output = match (self.output.as_deref(), outputs) {
            (Some(output), _) | (None, &[output]) => output,
            _ => return Err(Error::input(format!("choose one of {outputs:?} with --output"))),
        };
        let target = self.target.as_deref().unwrap_or("labels");
        let loss = match self.loss {
            LossName::CrossEntropy => Loss::cross_entropy(output, target),
            LossName::Mse => Loss::mse(output, target),
            LossName::L1 => Loss::l1(output, target),
            LossName::Bce => Loss::bce(output, target),
            LossName::BceProbabilities => Loss::bce_of_probabilities(output, target),
            LossName::Output if self.target.is_none() => Loss::output(output),
            LossName::Output => return Err(Error::input("--loss output takes no --target")),
        };
        let loss = self.ignore_index.into_iter().fold(loss, Loss::ignore_index);
        Ok(self.class_axis.into_iter().fold(loss, Loss::class_axis))
    }

    /// Records the choice, which gave `loss`.
    pub fn record(&self, loss: &Loss, record: &mut Record) {
        let name = self.loss.to_possible_value().unwrap_or_default();
        record.keep("loss", name.get_name(), "cross-entropy");
        record.keep_some("output", Some(&loss.output));
        record.keep("target", self.target.as_deref().unwrap_or("labels"), "labels");
        record.keep_some("ignore_index", self.ignore_index);
        record.keep("class_axis", self.class_axis.unwrap_or(-1), "-1");
    }
}

#[derive(Args)]
#[command(next_help_heading = "Optimizer")]
pub(super) struct OptimizerChoice {
    /// The update rule
    #[arg(long, value_enum, ignore_case = true, default_value = "adamw")]
    optimizer: OptimizerName,
    /// The peak learning rate [default: PyTorch's for the rule]
    #[arg(long)]
    lr: Option<f64>,
    /// How the rate falls over the whole run
    #[arg(long, value_enum, ignore_case = true, default_value = "constant")]
    schedule: ScheduleName,
    /// Steps over which the rate first rises
    #[arg(long, value_name = "STEPS", default_value = "0")]
    warmup: u64,
    /// For the step schedule: the steps between falls
    #[arg(long, value_name = "STEPS", required_if_eq("schedule", "step"))]
    step_size: Option<u64>,
    /// For the step schedule: the factor of each fall [default: 0.1]
    #[arg(long, requires = "step_size")]
    gamma: Option<f64>,
    /// [default: 0.01 for adamw and lamb, and otherwise 0]
    #[arg(long)]
    weight_decay: Option<f64>,
    /// For sgd and rmsprop [default: 0]
    #[arg(long)]
    momentum: Option<f64>,
    /// Another setting of the rule, such as beta2=0.98 or nesterov=1; may be repeated
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse_setting)]
    others: Vec<(String, f64)>,
    /// The limit on the joint norm of the gradients
    #[arg(long, value_name = "NORM")]
    clip_norm: Option<f64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum OptimizerName {
    Sgd,
    Adam,
    Adamw,
    Adamax,
    Lamb,
    Rmsprop,
    Adagrad,
    Adadelta,
}

#[derive(Clone, Copy, ValueEnum)]
enum ScheduleName {
    Constant,
    Cosine,
    Linear,
    Step,
}

fn parse_setting(text: &str) -> Result<(String, f64), &'static str> {
    let parse =
        |(name, value): (&str, &str)| Some((name.trim().to_owned(), value.trim().parse().ok()?));
    text.split_once('=').and_then(parse).ok_or("expected a name and a number, such as eps=1e-6")
}

impl OptimizerChoice {
    /// The optimizer, for a run of `steps` steps.
    pub fn optimizer(&self, steps: u64) -> Result<Optimizer> {
        let schedule = |default_lr| self.schedule(self.lr.unwrap_or(default_lr), steps);
        let mut optimizer = match self.optimizer {
            OptimizerName::Sgd => Optimizer::sgd(schedule(1e-3)?),
            OptimizerName::Adam => Optimizer::adam(schedule(1e-3)?),
            OptimizerName::Adamw => Optimizer::adamw(schedule(1e-3)?),
            OptimizerName::Adamax => Optimizer::adamax(schedule(2e-3)?),
            OptimizerName::Lamb => Optimizer::lamb(schedule(1e-3)?),
            OptimizerName::Rmsprop => Optimizer::rmsprop(schedule(1e-2)?),
            OptimizerName::Adagrad => Optimizer::adagrad(schedule(1e-2)?),
            OptimizerName::Adadelta => Optimizer::adadelta(schedule(1.0)?),
        };
        optimizer = self.weight_decay.into_iter().fold(optimizer, Optimizer::weight_decay);
        optimizer = self.momentum.into_iter().fold(optimizer, Optimizer::momentum);
        optimizer = self.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm);
        Ok(self
            .others
            .iter()
            .fold(optimizer, |optimizer, (name, value)| optimizer.set(name, *value)))
    }

    fn schedule(&self, lr: f64, steps: u64) -> Result<Schedule> {
        let schedule = match (self.schedule, self.step_size) {
            (ScheduleName::Constant, None) => Schedule::constant(lr),
            (ScheduleName::Cosine, None) => Schedule::cosine(lr, steps),
            (ScheduleName::Linear, None) => Schedule::linear(lr, steps),
            (ScheduleName::Step, Some(size)) => Schedule::step(lr, size, self.gamma.unwrap_or(0.1)),
            _ => return Err(Error::input("--step-size goes with --schedule step")),
        };
        Ok(schedule.warmup(self.warmup))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Head")]
pub(super) struct HeadChoice {
    /// Replace the outputs by the result of a new linear layer on this tensor
    #[arg(long, value_name = "TENSOR", requires = "head_classes")]
    head: Option<String>,
    /// The width of the layer
    #[arg(long, value_name = "N", requires = "head")]
    head_classes: Option<usize>,
    /// Pool the tensor first: mean or first
    #[arg(long, value_name = "POOL", requires = "head")]
    head_pool: Option<Pool>,
    /// The input that masks the mean
    #[arg(long, value_name = "NAME", requires = "head_pool")]
    head_mask: Option<String>,
    /// The name of the layer's result
    #[arg(long, value_name = "NAME", requires = "head", default_value = "logits")]
    head_output: String,
}

impl HeadChoice {
    pub fn record(&self, record: &mut Record) {
        record.keep_some("head", self.head.as_ref());
        record.keep_some("head_classes", self.head_classes);
        record.keep_some("head_pool", self.head_pool);
        record.keep_some("head_mask", self.head_mask.as_ref());
    }

    /// The name of the head's result, if there is a head.
    pub fn output(&self) -> Option<&str> {
        self.head.as_ref().map(|_| self.head_output.as_str())
    }

    pub fn head(&self) -> Option<LinearHead> {
        let head =
            LinearHead::new(self.head.as_ref()?, self.head_classes?).output(&self.head_output);
        let head = self.head_pool.into_iter().fold(head, LinearHead::pool);
        Some(self.head_mask.as_deref().into_iter().fold(head, LinearHead::mask))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Numerics")]
pub(super) struct NumericChoice {
    /// Seeds shuffling, dropout, stochastic rounding and a head
    #[arg(long, default_value = "0")]
    pub seed: u64,
    /// Split each batch into this many parts, to save memory
    #[arg(long, value_name = "N", default_value = "1")]
    accumulation: usize,
    /// float32, float16, bfloat16, mixed_float16 or mixed_bfloat16
    #[arg(long, default_value = "float32")]
    precision: Precision,
    /// Round narrow floats stochastically
    #[arg(long)]
    stochastic_rounding: bool,
    /// A factor, or auto
    #[arg(long, value_name = "SCALE", default_value = "1")]
    loss_scale: LossScale,
    /// What a narrow float overflows to: infinity, saturate or nan
    #[arg(long, default_value = "infinity")]
    overflow: Overflow,
    /// Stop at a floating-point fault: inv, div0 or oflo; may be repeated
    #[arg(long = "trap", value_name = "TRAP")]
    traps: Vec<Trap>,
    /// Round the running sums of float16 products to float16
    #[arg(long)]
    half_partials: bool,
    /// Take the variance of norms in one pass
    #[arg(long)]
    no_stable_norm: bool,
    /// Turn the model's dropout off
    #[arg(long)]
    no_dropout: bool,
}

impl NumericChoice {
    pub fn options(&self) -> Options {
        let options = Options::new()
            .seed(self.seed)
            .accumulation(self.accumulation)
            .precision(self.precision)
            .stochastic_rounding(self.stochastic_rounding)
            .loss_scale(self.loss_scale)
            .overflow(self.overflow)
            .half_partials(self.half_partials)
            .stable_norm(!self.no_stable_norm)
            .dropout(!self.no_dropout);
        self.traps.iter().copied().fold(options, Options::trap)
    }

    /// Traps change no result, and every checkpoint has the loss scale.
    pub fn record(&self, record: &mut Record) {
        record.keep("seed", self.seed, "0");
        record.keep("precision", self.precision, "float32");
        record.keep("overflow", self.overflow, "infinity");
        record.keep_switch("stochastic_rounding", self.stochastic_rounding);
        record.keep_switch("half_partials", self.half_partials);
        record.keep_switch("no_stable_norm", self.no_stable_norm);
        record.keep_switch("no_dropout", self.no_dropout);
    }
}
