//! Charging steps to the layers of the user's model, which are read off the names of its nodes.

use std::time::Duration;

use indexmap::IndexMap;
use serde::Serialize;
use tremula_ipu::Estimate;

use super::Cost;
use super::steps::{Pass, StepRow};

/// What TensorFlow puts before the name of a gradient.
const TAPE: &str = "gradient_tape/";

/// What one layer of a model costs in a run, with its gradient.
///
/// A layer is a PyTorch module, the nodes whose names share a path such as `/encoder/layer.0/dense`,
/// or else one node. A step that fuses several layers is charged to the first.
#[derive(Clone, Debug, Default, Serialize)]
pub struct LayerProfile {
    name: String,
    #[serde(flatten)]
    pub(super) cost: Cost,
    /// In the order of [`Pass::ALL`].
    pass_seconds: [f64; Pass::ALL.len()],
    pub(super) ipu_cycles: Option<u64>,
}

impl LayerProfile {
    /// Its name in the model, or what Tremula calls a part that it adds, such as `the optimizer`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its measured time. Work beside other replicas or stages counts by its share of the threads.
    pub fn time(&self) -> Duration {
        Duration::from_secs_f64(self.cost.seconds)
    }

    /// The operations in its products, convolutions and attention, with a multiply-add as two.
    pub fn flops(&self) -> f64 {
        self.cost.flops
    }

    /// The bytes that its steps read and write, if none reads an element twice.
    pub fn bytes(&self) -> f64 {
        self.cost.bytes
    }
}

/// The layers of `steps`, each of which is told its own, and those that only `estimate` has.
pub(super) fn group(steps: &mut [StepRow], estimate: Option<&Estimate>) -> Vec<LayerProfile> {
    let mut layers = IndexMap::<String, LayerProfile>::new();
    for step in steps {
        let entry = layers.entry(layer_among(&layers, &step.origin));
        step.layer = entry.index();
        let layer = entry.or_default();
        layer.cost.add(step.cost);
        layer.pass_seconds[step.pass as usize] += step.cost.seconds;
    }
    for place in estimate.iter().flat_map(|x| &x.layers).filter(|x| x.cycles.total() > 0) {
        let cycles = &mut layers.entry(layer_among(&layers, &place.name)).or_default().ipu_cycles;
        *cycles = Some(cycles.unwrap_or(0).saturating_add(place.cycles.total()));
    }
    layers.into_iter().map(|(name, layer)| LayerProfile { name, ..layer }).collect()
}

/// TensorFlow nests some gradients under their forward op, and so one level below their layer.
fn layer_among(known: &IndexMap<String, LayerProfile>, origin: &str) -> String {
    let name = layer_name(origin);
    let may_be_nested = origin.contains(TAPE) && !known.contains_key(&name);
    match name.rsplit_once('/') {
        Some((outer, _)) if may_be_nested && known.contains_key(outer) => outer.to_owned(),
        _ => name,
    }
}

/// The layer of the place that `origin` describes.
fn layer_name(origin: &str) -> String {
    let origin = without_advice(origin).trim_start_matches("the gradient of ");
    let (kind, rest) = origin.split_once(' ').unwrap_or((origin, ""));
    match kind {
        // What a loop carries has no name.
        _ if kind.is_empty() || origin == r#"output """# => "unnamed steps".to_owned(),
        "the" if rest.starts_with("update of ") => "the optimizer".to_owned(),
        "input" | "output" | "anchor" | "graph" | "the" => origin.to_owned(),
        _ => match (rest.strip_prefix("in "), quoted(rest)) {
            // A PyTorch op, as `linear in model.py:12 (encoder.fc)` or `relu in model.py:13`.
            (Some(place), _) => {
                let module = place.strip_suffix(')').and_then(module_after_line);
                module.unwrap_or(place).to_owned()
            }
            (_, Some((name, ""))) if !name.is_empty() => scope_of(&name).to_owned(),
            // A node that PyTorch's exporter has noted the module of.
            (_, Some((_, after))) if after.starts_with(" in \"") => {
                quoted(&after[4..]).map_or_else(|| origin.to_owned(), |(module, _)| module)
            }
            // A node of a function is the call's, whose name alone tells its uses apart.
            (_, Some((_, after))) if after.starts_with(" of ") => layer_name(&after[4..]),
            _ => origin.to_owned(),
        },
    }
}

/// What follows `file:12 (`. A file's name and a module's may both have brackets.
fn module_after_line(place: &str) -> Option<&str> {
    let follows_line = |&at: &usize| {
        place[..at].rsplit_once(':').is_some_and(|(_, line)| line.parse::<u32>().is_ok())
    };
    let mut opens = place.match_indices(" (").map(|x| x.0);
    opens.clone().find(follows_line).or_else(|| opens.by_ref().last()).map(|at| &place[at + 2..])
}

/// The origin of a loss also says what its labels must be, for the sake of errors.
pub(super) fn without_advice(origin: &str) -> &str {
    origin.split_once(", whose labels ").map_or(origin, |x| x.0)
}

/// A node's name without its last part, unless nothing else is there.
fn scope_of(name: &str) -> &str {
    let name = name.trim_start_matches(TAPE);
    name.rsplit_once('/').map(|x| x.0).filter(|scope| !scope.is_empty()).unwrap_or(name)
}

/// The string that `text` starts with, as `{:?}` wrote it, and the rest. Escapes of characters
/// that cannot be shown stay as they are.
fn quoted(text: &str) -> Option<(String, &str)> {
    let (mut characters, mut name) = (text.strip_prefix('"')?.chars(), String::new());
    loop {
        match characters.next()? {
            '"' => return Some((name, characters.as_str())),
            '\\' => match characters.next()? {
                plain @ ('"' | '\\') => name.push(plain),
                escaped => name.extend(['\\', escaped]),
            },
            plain => name.push(plain),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_is_read_off_the_origin_in_every_front_end() {
        for (origin, layer) in [
            (r#"MatMul "/encoder/layer.0/dense/MatMul""#, "/encoder/layer.0/dense"),
            (r#"the gradient of Add "/encoder/layer.0/dense/Add""#, "/encoder/layer.0/dense"),
            (r#"Relu "/Relu_1""#, "/Relu_1"),
            (r#"Gemm "a \"b\"\n\\""#, r#"a "b"\n\"#),
            (r#"Mul "inner/x" of Block "net/block_2/call""#, "net/block_2"),
            (r#"Gemm "node_Gemm_7" in "blocks.1.fc""#, "blocks.1.fc"),
            (r#"MatMul "gradient_tape/model/dense/MatMul""#, "model/dense"),
            ("linear in /a (1)/model.py:12 (encoder.fc)", "encoder.fc"),
            ("linear in model.py:12 (enc (big))", "enc (big)"),
            ("relu in /a/model.py:13", "/a/model.py:13"),
            (r#"the update of "fc.weight""#, "the optimizer"),
            ("the loss, whose labels must be from 0 to 9", "the loss"),
            (r#"output "a/b""#, r#"output "a/b""#),
            (r#"output """#, "unnamed steps"),
            (r#"Add """#, r#"Add """#),
            (r#"Add "unfinished\"#, r#"Add "unfinished\"#),
        ] {
            assert_eq!(layer_name(origin), layer);
        }
    }
}
