//! Opening and decoding a model's file, and finding the files of its external data.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use tremula_ir::{Error, Result, WeightFile, ensure};

use crate::proto::{Bytes, Message, ModelProto};

/// A model's file, mapped for as long as it takes to load it.
pub(super) struct ModelFile {
    pub weights: Arc<WeightFile>,
    pub bytes: Bytes,
    pub path: PathBuf,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        let weights = open_regular(path)?;
        #[expect(unsafe_code, reason = "parsing a mapping leaves the pages of weights untouched")]
        // SAFETY: the mapping is only read, and is dropped once the model is loaded. Whoever
        // rewrites the file in that time can garble the parse, and `WeightFile` notices the change.
        let mapping = unsafe { Mmap::map(weights.file()) };
        let mapping = mapping.map_err(|cause| Error::io("read the model", cause))?;
        Ok(Self { weights, bytes: Bytes::from_owner(mapping), path: path.to_owned() })
    }

    /// Where in the file `part` lies, if it was decoded from it without a copy.
    pub fn offset_of(&self, part: &[u8]) -> Option<u64> {
        let offset = part.as_ptr().addr().checked_sub(self.bytes.as_ptr().addr())?;
        (offset + part.len() <= self.bytes.len()).then_some(offset as u64)
    }

    /// Opens external data, which must not lead a model to read files outside its folder.
    pub fn open_external(&self, location: &str) -> Result<Arc<WeightFile>> {
        let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let outside = format!("external data {location:?} lies outside the model's folder");
        ensure!(Path::new(location).components().all(stays), "{outside}");
        let path = folder_of(&self.path).join(location);
        let target = real_path(&path)
            .map_err(|error| error.hint("the model keeps its weights there: copy that file too"))?;
        // In a download cache, the model and its data are both links into one store.
        let folders =
            [real_path(folder_of(&self.path))?, folder_of(&real_path(&self.path)?).into()];
        ensure!(folders.iter().any(|folder| target.starts_with(folder)), "{outside}");
        open_regular(&target)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn cannot_open(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::io(format_args!("open {}", path.display()), cause)
}

fn real_path(path: &Path) -> Result<PathBuf> {
    fs::canonicalize(path).map_err(|cause| cannot_open(path, cause))
}

/// Opening a pipe could wait for ever, so the kind of file is checked first.
fn open_regular(path: &Path) -> Result<Arc<WeightFile>> {
    let metadata = fs::metadata(path).map_err(|cause| cannot_open(path, cause))?;
    if !metadata.is_file() {
        let kind = if metadata.is_dir() { "it is a directory" } else { "it is not a regular file" };
        return Err(cannot_open(path, kind));
    }
    WeightFile::open(path).map(Arc::new)
}

/// How files that are often mistaken for models begin, what they are, and what to do instead.
const LOOKALIKES: &[(&[u8], &str, &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer", "fetch the model with `git lfs pull`"),
    (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", "export the model to ONNX"),
    (b"<!DOCTYPE", "a web page", "download the raw file"),
    (b"<!doctype", "a web page", "download the raw file"),
];

pub(super) fn decode(bytes: Bytes) -> Result<ModelProto> {
    ensure!(!bytes.is_empty(), "not an ONNX model: it is empty");
    if let Some((_, kind, hint)) = LOOKALIKES.iter().find(|(start, ..)| bytes.starts_with(start)) {
        return Err(Error::invalid(format!("not an ONNX model: it is {kind}")).hint(*hint));
    }
    super::census::require_decodable(&bytes)?;
    let size = bytes.len();
    ModelProto::decode(bytes).map_err(|cause| {
        // Protobuf's messages nest up to 100 deep, and a subgraph takes three.
        if cause.to_string().ends_with("recursion limit reached") {
            return Error::unsupported("the model's subgraphs or types nest more than 31 deep");
        }
        Error::invalid(format!("not an ONNX model, or a truncated or damaged one: {cause}"))
            .hint(format!("it has {size} bytes; compare that with its source"))
    })
}
