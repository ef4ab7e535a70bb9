//! The readers of files that have checksums, which are made right so that the search gets past them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::Value;
use tremula::internal::ir::{Digest, Program};
use tremula::internal::{Cache, Engine};
use tremula::{Loss, Optimizer, Result, Tensor, Tensors, TrainerOptions};

use crate::{path_of, replace, save};

/// An engine, a program, and the one entry of the engine's cache with its magic and its key.
static CACHED: LazyLock<(Engine, Program, PathBuf, Vec<u8>)> = LazyLock::new(|| {
    let cache = Cache::new(path_of("scratch", "cache", "entries")).unwrap();
    cache.prune(0).unwrap();
    let engine = Engine::new(Some(1), Some(cache)).unwrap();
    let program: Program = "graph \"main\"".parse().unwrap();
    engine.compile(program.clone(), &Default::default(), &[], &|_| {}).unwrap();
    let path = engine.cache().unwrap().entries().unwrap().remove(0).path;
    let start = fs::read(&path).unwrap()[..32].to_vec();
    (engine, program, path, start)
});

/// Loads `data` as a plan and prepares its weights. It is not run: kernels trust a plan as code.
pub fn cache_entry(data: &[u8]) -> Result<()> {
    let (engine, program, path, start) = &*CACHED;
    let [length, checksum] = [data.len() as u128, Digest::of_bytes(data).0].map(u128::to_le_bytes);
    replace(path, &[start, &length[..], &checksum, data].concat());
    engine.compile(program.clone(), &Default::default(), &[], &|_| {}).map(drop)
}

/// A `.npy`, `.npz` or `.safetensors` file. One with a checksum is also loaded as a checkpoint.
pub fn tensors(data: &[u8]) -> Result<()> {
    let read = |bytes: &[u8]| Tensors::read(save("scratch", "tensors", "data", bytes));
    let as_given = read(data);
    let Some((mut header, elements)) = split_safetensors(data) else { return as_given.map(drop) };
    let tensors = read(&join_safetensors(&header, elements))?;
    let Some(checksum) = checksum(&header["__metadata__"], &tensors) else { return Ok(()) };
    header["__metadata__"]["checksum"] = checksum.to_string().into();
    resume(&save("scratch", "tensors", "data", &join_safetensors(&header, elements)))
}

/// The header and what follows it, whatever length the file states.
fn split_safetensors(data: &[u8]) -> Option<(Value, &[u8])> {
    let mut values = serde_json::Deserializer::from_slice(data.get(8..)?).into_iter::<Value>();
    let header = values.next()?.ok().filter(Value::is_object)?;
    let rest = &data[8 + values.byte_offset()..];
    Some((header, &rest[rest.iter().take_while(|&&byte| byte == b' ').count()..]))
}

fn join_safetensors(header: &Value, elements: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), elements].concat()
}

/// As `docs/training.md` defines it.
fn checksum(metadata: &Value, tensors: &Tensors) -> Option<Digest> {
    let mut metadata: BTreeMap<String, String> = serde_json::from_value(metadata.clone()).ok()?;
    metadata.remove("checksum")?;
    let mut listing: String = metadata.iter().map(|(key, x)| format!("{key}\0{x}\0")).collect();
    for (name, tensor) in tensors.iter().collect::<BTreeMap<_, _>>() {
        listing += &format!("{name}\0{}\0{}\0", tensor.ty(), Digest::of_bytes(tensor.as_bytes()));
    }
    Some(Digest::of_bytes(listing.as_bytes()))
}

/// Loads a checkpoint into the trainer that `seeds.py` saved those of, and takes a step.
fn resume(checkpoint: &Path) -> Result<()> {
    let optimizer = Optimizer::adam(0.1);
    let options = TrainerOptions::new(Loss::mse("y", "target"), optimizer).threads(1);
    let model = path_of("seeds", "trainer", "model.onnx");
    let mut trainer = options.open(model).expect("the seeds have been made");
    trainer.load_checkpoint(checkpoint)?;
    let ones = Tensor::new(&[1, 2], &[1.0f32; 2])?;
    trainer.step([("x", &ones), ("target", &ones)])?;
    trainer.lr();
    Ok(())
}
