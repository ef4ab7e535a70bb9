//! What the name of a TensorFlow op says: its layer, its pipeline stage and its part of the step.

use tremula_ir::{Origin, Phase, Tags};

use crate::proto::Metadata;

/// A name scope of this and a number marks a pipeline stage. A gradient repeats the scopes of its
/// forward op.
const STAGE_SCOPE: &str = "pipeline_stage_";

/// The origin of an op that is run by the one at `caller`.
pub(crate) fn origin(metadata: &Metadata, caller: &Origin) -> Origin {
    let Metadata { op_type, op_name } = metadata;
    if op_name.is_empty() || op_name.starts_with("XLA_") {
        return caller.clone();
    }
    let (mut tags, mut path) = (caller.tags(), Vec::new());
    for scope in op_name.split('/').filter(|scope| !scope.contains("PartitionedCall")) {
        match stage_of(scope) {
            Some(stage) => tags.stage = Some(stage),
            None => path.push(scope),
        }
    }
    // The body of a loop within a function is named from that function, as `while/MatMul`.
    let loop_name = caller.description().and_then(|x| x.split_once(" \"")?.1.strip_suffix('"'));
    if let Some((outer, _)) = loop_name.and_then(|name| name.rsplit_once("/while"))
        && path.first() == Some(&"while")
    {
        path[0] = outer;
    }
    if path.iter().any(|scope| matches!(*scope, "gradient_tape" | "gradients")) {
        tags = Tags { phase: Phase::Backward, ..tags };
    }
    Origin::new(format!("{op_type} {:?}", path.join("/"))).tagged(tags)
}

/// TensorFlow makes a repeated scope unique with a suffix such as `_1`.
fn stage_of(scope: &str) -> Option<u16> {
    scope.strip_prefix(STAGE_SCOPE)?.split('_').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gradient_has_the_stage_of_its_layer() {
        let op_name = "gradient_tape/model/pipeline_stage_2_1/dense/MatMul".to_owned();
        let found = origin(&Metadata { op_type: "MatMul".to_owned(), op_name }, &Origin::default());
        assert_eq!(found.description(), Some("MatMul \"gradient_tape/model/dense/MatMul\""));
        assert_eq!((found.tags().stage, found.tags().phase), (Some(2), Phase::Backward));
    }
}
