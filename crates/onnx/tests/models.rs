//! Loading, checking and specialising models. `tests/onnx` checks what each op computes.

use std::fs;
use std::path::Path;

use tremula_ir::{
    DType, ErrorKind, Interpreter, LiteralSource, ProgramBuilder, Result, Tensor, Type, verify,
};
use tremula_onnx::proto::*;
use tremula_onnx::{Fact, Given, Model, dtype_from_onnx, dtype_to_onnx, infer_node};

/// A node written as `Add x y -> z`.
fn node(text: &str) -> NodeProto {
    let names = |text: &str| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
    let (call, outputs) = text.split_once("->").unwrap();
    let mut input = names(call);
    NodeProto { op_type: input.remove(0), input, output: names(outputs), ..Default::default() }
}

/// An input written as `x: float32[batch,3]`.
fn input(text: &str) -> ValueInfoProto {
    let (name, ty) = text.split_once(": ").unwrap();
    let (dtype, dims) = ty.trim_end_matches(']').split_once('[').unwrap();
    let dim = |size: &str| Dimension {
        value: Some(size.parse().map_or(DimensionValue::Param(size.into()), DimensionValue::Value)),
        ..Default::default()
    };
    let tensor = TensorTypeProto {
        elem_type: dtype_to_onnx(DType::from_name(dtype).unwrap()),
        shape: Some(TensorShapeProto { dim: dims.split(',').map(dim).collect() }),
    };
    let r#type = Some(TypeProto { value: Some(TypeValue::Tensor(tensor)), ..Default::default() });
    ValueInfoProto { name: name.into(), r#type, ..Default::default() }
}

/// A model whose output is `y`.
fn model(inputs: &[&str], nodes: &[&str], initializer: Vec<TensorProto>) -> ModelProto {
    let graph = GraphProto {
        input: inputs.iter().copied().map(input).collect(),
        node: nodes.iter().copied().map(node).collect(),
        output: vec![ValueInfoProto { name: "y".into(), ..Default::default() }],
        initializer,
        ..Default::default()
    };
    let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 17 }];
    ModelProto { graph: Some(graph), opset_import, ..Default::default() }
}

fn load(inputs: &[&str], nodes: &[&str]) -> Result<Model> {
    Model::from_proto(&model(inputs, nodes, Vec::new()), 1)
}

fn ramp(len: usize) -> Tensor {
    Tensor::new(&[len], &(0..len).map(|index| index as f32).collect::<Vec<_>>()).unwrap()
}

/// An initializer `w` of the type of `tensor`, without its elements.
fn initializer(tensor: &Tensor) -> TensorProto {
    let dims = tensor.shape().iter().map(|&size| size as i64).collect();
    let data_type = dtype_to_onnx(tensor.dtype());
    TensorProto { name: "w".into(), dims, data_type, ..Default::default() }
}

fn with_raw_data(tensor: &Tensor) -> TensorProto {
    TensorProto { raw_data: Some(tensor.as_bytes().to_vec().into()), ..initializer(tensor) }
}

fn serialised(weight: TensorProto) -> Vec<u8> {
    model(&[], &["Neg w -> y"], vec![weight]).encode_to_vec()
}

fn open(folder: &Path, bytes: &[u8]) -> Result<Model> {
    fs::write(folder.join("model.onnx"), bytes).unwrap();
    Model::open(folder.join("model.onnx"), 2)
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, parts: &[&str]) {
    let text = outcome.map(drop).unwrap_err().to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in:\n{text}");
}

#[test]
fn large_weights_stay_in_the_file_under_the_same_digest() {
    let (folder, weight) = (tempfile::tempdir().unwrap(), ramp(1 << 20));
    let bytes = serialised(with_raw_data(&weight));
    let (opened, decoded) =
        (open(folder.path(), &bytes).unwrap(), Model::from_bytes(bytes, 1).unwrap());
    let [in_file, in_memory] = [&opened, &decoded].map(|x| x.initializers().next().unwrap().1);
    assert!(matches!(in_file.source(), LiteralSource::File(..)));
    assert_eq!(in_file.evaluate().unwrap(), weight);
    assert_eq!(in_file.digest(), in_memory.digest());
    assert_eq!(opened.summary().parameter_bytes, 4 << 20);
}

#[test]
fn external_data_must_fit_a_file_in_the_models_folder() {
    let (root, weight) = (tempfile::tempdir().unwrap(), ramp(4));
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("data"), [&[0; 3], weight.as_bytes()].concat()).unwrap();
    fs::write(&outside, weight.as_bytes()).unwrap();
    std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
    let external = |location: &str, offset: &str, length: &str| {
        let entries = [("location", location), ("offset", offset), ("length", length)];
        let entry = |(key, value): (&str, &str)| StringStringEntryProto {
            key: key.into(),
            value: value.into(),
        };
        let (external_data, data_location) =
            (entries.map(entry).into(), DataLocation::External.into());
        serialised(TensorProto { external_data, data_location, ..initializer(&weight) })
    };
    let model = open(&folder, &external("data", "3", "16")).unwrap();
    assert_eq!(model.initializers().next().unwrap().1.tensor(), Some(&weight));
    for (location, offset, length, problem) in [
        ("../outside", "0", "16", "outside the model's folder"),
        (outside.to_str().unwrap(), "0", "16", "outside the model's folder"),
        ("link", "0", "16", "outside the model's folder"),
        ("absent", "0", "16", "copy that file too"),
        ("data", "4", "16", "do not fit"),
        ("data", "18446744073709551615", "16", "do not fit"),
        ("data", "-1", "16", "the offset \"-1\""),
        ("data", "0", "12", "takes 16 bytes, not 12"),
    ] {
        assert_fails(
            open(&folder, &external(location, offset, length)),
            &[problem, "initializer \"w\""],
        );
    }
    assert_fails(Model::from_bytes(external("data", "3", "16"), 1), &["by its path"]);
}

#[test]
fn files_that_are_not_models_are_named() {
    let folder = tempfile::tempdir().unwrap();
    for (bytes, problem) in [
        (&b""[..], "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"{\"architectures\": []}", "not an ONNX model"),
    ] {
        assert_fails(open(folder.path(), bytes), &[problem, "model.onnx"]);
    }
    assert_fails(Model::open(folder.path(), 1), &["it is a directory"]);
    assert_fails(
        Model::open(folder.path().join("absent.onnx"), 1),
        &["cannot open", "absent.onnx"],
    );
}

#[test]
fn truncation_is_noticed_and_damage_never_panics() {
    let bytes = serialised(with_raw_data(&ramp(3)));
    assert_eq!(ModelProto::decode(&bytes[..]).unwrap().encode_to_vec(), bytes);
    for len in 1..bytes.len() {
        assert_fails(Model::from_bytes(bytes[..len].to_vec(), 1), &["truncated"]);
    }
    for (index, flip) in (0..bytes.len()).flat_map(|index| (1..=255).map(move |flip| (index, flip)))
    {
        let mut damaged = bytes.clone();
        damaged[index] ^= flip;
        let _ = Model::from_bytes(damaged, 1).and_then(|model| model.specialise(&[]));
    }
}

#[test]
fn malformed_graphs_are_refused() {
    for (nodes, problem) in [
        (&["Neg z -> y"][..], "nothing defines the tensor \"z\"\n  at Neg \"y\""),
        (&["Neg z -> y", "Neg y -> z"], "cycle"),
        (&["Neg x -> y", "Abs x -> y"], "\"y\" is defined twice"),
        (&["Neg x x -> y"], "at most 1"),
    ] {
        assert_fails(load(&["x: float32[2]"], nodes), &[problem]);
    }
    let boastful = TensorProto { dims: vec![1 << 40], ..initializer(&ramp(0)) };
    assert_fails(Model::from_bytes(serialised(boastful), 1), &["elements, not 0"]);
}

#[test]
fn a_function_that_calls_itself_is_refused() {
    let mut proto = model(&["x: float32[2]"], &["Again x -> y"], Vec::new());
    let (input, output, node) = (vec!["a".into()], vec!["b".into()], vec![node("Again a -> b")]);
    proto.functions.push(FunctionProto {
        name: "Again".into(),
        input,
        output,
        node,
        ..Default::default()
    });
    assert_fails(Model::from_proto(&proto, 1), &["nest more than"]);
}

#[test]
fn functions_cannot_multiply_without_bound() {
    let mut proto = model(&["x: float32[2]"], &["F0 x -> y"], Vec::new());
    for level in 0..30 {
        let calls = ["a -> t", "t -> b"].map(|rest| node(&format!("F{} {rest}", level + 1)));
        let mut node = Vec::from(calls);
        node[0].doc_string = "long".repeat(1 << 12);
        let (name, input, output) = (format!("F{level}"), vec!["a".into()], vec!["b".into()]);
        proto.functions.push(FunctionProto { name, input, output, node, ..Default::default() });
    }
    let (name, names) = ("F30".into(), vec!["a".to_owned()]);
    proto.functions.push(FunctionProto {
        name,
        input: names.clone(),
        output: names,
        ..Default::default()
    });
    assert_fails(Model::from_proto(&proto, 1), &["too large"]);
}

#[test]
fn opsets_outside_the_range_are_refused() {
    let load_at = |version| {
        let mut proto = model(&["x: float32[2]"], &["Neg x -> y"], Vec::new());
        proto.opset_import[0].version = version;
        Model::from_proto(&proto, 1)
    };
    load_at(1).unwrap();
    for version in [0, 1000] {
        assert_eq!(load_at(version).unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

#[test]
fn wrong_inputs_are_explained() {
    let model = load(&["a: int64[n,3]", "b: int64[n,3]"], &["Add a b -> y"]).unwrap();
    let specialise = |name: &str, ty: &str| {
        let (a, other) = ("int64[2,3]".parse().unwrap(), ty.parse().unwrap());
        model.specialise(&[Given::of_type("a", &a), Given::of_type(name, &other)])
    };
    assert_fails(model.specialise(&[]), &["missing inputs \"a\" (int64[n,3]), \"b\""]);
    assert_fails(specialise("c", "int64[2,3]"), &["no input called \"c\"", "it takes \"a\""]);
    assert_fails(
        specialise("b", "int32[2,3]"),
        &["should be int64[n,3], not int32[2,3]", "astype"],
    );
    assert_fails(specialise("b", "int64[3]"), &["rank is 1, not 2", "batch axis"]);
    assert_fails(specialise("b", "int64[2,4]"), &["axis 1 has size 4, not 3"]);
    assert_fails(
        specialise("b", "int64[5,3]"),
        &["at Add \"y\"", "\"n\" is 2 in input \"a\" but 5"],
    );
    assert!(specialise("b", "int64[1,3]").is_ok());
}

#[test]
fn only_inputs_that_decide_a_shape_are_baked_in() {
    let inputs = ["x: float32[6]", "top: float32[1]", "shape: int64[2]"];
    let model = load(&inputs, &["Min x top -> low", "Reshape low shape -> y"]).unwrap();
    let tensors = [ramp(6), ramp(1), Tensor::new(&[2], &[-1i64, 2]).unwrap()];
    let views = tensors.each_ref().map(Tensor::view);
    let mut given =
        [0, 1, 2].map(|index| Given::tensor(&model.inputs()[index].name, &views[index]));
    let specialised = model.specialise(&given).unwrap();
    assert_eq!(specialised.baked_inputs, [2]);
    assert_eq!(Interpreter::new(&specialised.program).run(&tensors).unwrap()[0].shape(), [3, 2]);
    given[2].bytes = None;
    assert_fails(model.specialise(&given), &["the elements of the inputs [\"shape\"]"]);
}

#[test]
fn branches_of_different_shapes_ask_for_the_elements_of_the_condition() {
    let mut proto = model(&["x: float32[2,3]", "c: bool[1]"], &["If c -> y"], Vec::new());
    let branch = |(name, only_node): (&str, &str)| AttributeProto {
        name: name.into(),
        r#type: AttributeType::Graph.into(),
        g: model(&[], &[only_node], Vec::new()).graph.map(Box::new),
        ..Default::default()
    };
    let branches = [("then_branch", "Neg x -> y"), ("else_branch", "Transpose x -> y")];
    proto.graph.as_mut().unwrap().node[0].attribute = branches.map(branch).into();
    let (x, c) = (Type::new(DType::F32, &[2, 3]), Type::new(DType::Bool, &[1]));
    let given = [Given::of_type("x", &x), Given::of_type("c", &c)];
    let error = Model::from_proto(&proto, 1).unwrap().specialise(&given).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
}

#[test]
fn a_shape_from_computed_data_is_refused() {
    let model =
        load(&["x: int64[n]"], &["ReduceMax x -> size", "ConstantOfShape size -> y"]).unwrap();
    let x = Tensor::zeros(DType::I64, &[1 << 20]).unwrap();
    assert_fails(
        model.specialise(&[Given::tensor("x", &x.view())]),
        &["data that the model computes"],
    );
}

#[test]
fn import_appends_what_is_wanted_to_any_graph() {
    let nodes = ["Mul x w -> product", "Add product unbound -> y"];
    let proto =
        model(&["x: float32[2]", "unbound: float32[2]"], &nodes, vec![with_raw_data(&ramp(2))]);
    let (model, program) = (Model::from_proto(&proto, 1).unwrap(), ProgramBuilder::default());
    let body = program.add_graph("body");
    let bindings = ["x", "w"].map(|name| (name, body.input(name, ramp(2).ty().clone()).unwrap()));
    body.output("", model.import(body, &bindings, &["product"]).unwrap()[0]).unwrap();
    assert_eq!(body.graph().nodes().len(), 1);
    assert_fails(model.import(body, &bindings, &["y"]), &["missing input \"unbound\""]);
    verify(&program.finish()).unwrap();
}

#[test]
fn inference_carries_the_values_of_shapes() {
    let opsets = model(&[], &[], Vec::new()).opset_import;
    let of_type = |shape: &[usize]| Fact { ty: Type::new(DType::F32, shape), value: None };
    let shape = infer_node(&node("Shape x -> s"), &opsets, &[("x", &of_type(&[2, 3]))]).unwrap();
    let doubled = infer_node(&node("Add s s -> d"), &opsets, &[("s", &shape[0]); 2]).unwrap();
    let inputs = [("x", &of_type(&[24])), ("d", &doubled[0])];
    let reshaped = infer_node(&node("Reshape x d -> y"), &opsets, &inputs).unwrap();
    assert_eq!(reshaped[0].ty.to_string(), "float32[4,6]");
}

#[test]
fn every_element_type_has_a_number() {
    assert!(
        DType::ALL
            .iter()
            .chain(DType::TINY)
            .all(|&dtype| dtype_from_onnx(dtype_to_onnx(dtype)) == Some(dtype))
    );
}

#[test]
fn a_model_can_be_shared_between_threads() {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<Model>();
}
