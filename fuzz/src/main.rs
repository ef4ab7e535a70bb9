//! One libFuzzer binary for all readers. `FUZZ_TARGET` names the reader, and `FUZZ_FOLDER` is where
//! its files go. `run.py` sets both.

#![no_main]

mod files;
mod findings;
mod mutate;
mod programs;
mod protobuf;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

struct Target {
    name: &'static str,
    read: fn(&[u8]) -> tremula::Result<()>,
    /// A change that keeps the format's framing, which most changes to single bytes break.
    mutate: fn(&[u8], &mut Rng) -> Option<Vec<u8>>,
}

const TARGETS: [Target; 6] = [
    Target { name: "onnx", read: programs::onnx, mutate: protobuf::mutate },
    Target { name: "hlo", read: programs::hlo, mutate: protobuf::mutate },
    Target { name: "text", read: programs::text, mutate: mutate::text },
    Target { name: "cache", read: files::cache_entry, mutate: mutate::varint },
    Target { name: "tensors", read: files::tensors, mutate: mutate::text },
    // No reader: it turns programs into starting inputs for `text` and `cache`.
    Target { name: "derive", read: programs::derive_seeds, mutate: mutate::text },
];

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET is set");
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

/// The path of `name` in the folder for this kind of file of the target's, which is made.
fn path_of(kind: &str, target: &str, name: &str) -> PathBuf {
    let root = PathBuf::from(std::env::var_os("FUZZ_FOLDER").expect("FUZZ_FOLDER is set"));
    let folder = root.join(kind).join(target);
    std::fs::create_dir_all(&folder).expect("the folder can be made");
    folder.join(name)
}

fn save(kind: &str, target: &str, name: &str, contents: &[u8]) -> PathBuf {
    let path = path_of(kind, target, name);
    replace(&path, contents);
    path
}

fn replace(path: &Path, contents: &[u8]) {
    // Some file systems wait for the disk when a file is overwritten.
    _ = std::fs::remove_file(path);
    std::fs::write(path, contents).expect("the file can be written");
}

fuzz_target!(|data: &[u8]| findings::judge(data, TARGET.read));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = Rng::with_seed(seed.into());
    let mutated = (rng.u8(..4) > 0).then(|| (TARGET.mutate)(&data[..size], &mut rng)).flatten();
    match mutated.filter(|mutated| mutated.len() <= max_size) {
        Some(mutated) => {
            data[..mutated.len()].copy_from_slice(&mutated);
            mutated.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
});
