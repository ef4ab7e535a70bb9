//! Files of tensors.

mod npy;
mod npz;
pub(crate) mod safetensors;

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;

use tremula_base::{DType, Error, Result};

use crate::Tensors;
use crate::rename::write_durably;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Format {
    fn of_contents(start: &[u8]) -> Result<Self> {
        match start {
            _ if start.starts_with(npy::MAGIC) => Ok(Self::Npy),
            // The eight bytes of a length come before the JSON.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] if !start.starts_with(b"PK\x03\x04") => {
                Ok(Self::Safetensors)
            }
            [b'P', b'K', ..] => Ok(Self::Npz),
            _ => Err(Error::invalid("not a .npy, .npz or .safetensors file")),
        }
    }

    /// The format that the extension of `path` asks for, if it can hold `count` tensors.
    pub fn for_writing(path: &Path, count: usize) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let refusal = |why: &str| Error::input(format!("cannot write {}: {why}", path.display()));
        match extension.to_str() {
            Some("npy") if count == 1 => Ok(Self::Npy),
            Some("npy") => Err(refusal(&format!("a .npy file holds one tensor, not {count}"))
                .hint("write a .npz or .safetensors file")),
            Some("npz") => Ok(Self::Npz),
            Some("safetensors") => Ok(Self::Safetensors),
            _ => Err(refusal("the name must end in .npz, .safetensors or .npy")),
        }
    }

    fn check(self, name: &str, dtype: DType) -> Result<()> {
        match self {
            _ if dtype.is_tiny() => {
                Err(Error::input(format!("{name:?} is {dtype}, which these files cannot hold"))
                    .hint("cast it to a wider type in the model"))
            }
            Self::Npy | Self::Npz if dtype == DType::BF16 => {
                Err(Error::input(format!("{name:?} is bfloat16, which NumPy's files cannot hold"))
                    .hint("write a .safetensors file"))
            }
            Self::Safetensors if name == "__metadata__" => {
                Err(Error::input(format!("safetensors reserves the name {name:?}"))
                    .hint("write a .npz file"))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn read(path: &Path) -> Result<Tensors> {
    let failed = |cause| Error::io(format_args!("read {}", path.display()), cause);
    let mut file = File::open(path).map_err(failed)?;
    let mut start = Vec::new();
    (&mut file).take(16).read_to_end(&mut start).and_then(|_| file.rewind()).map_err(failed)?;
    let size = file.metadata().map_err(failed)?.len();
    let tensors = Format::of_contents(&start).and_then(|format| match format {
        Format::Npy => {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            Ok(Tensors::from_iter([(name, npy::read(&mut file, size)?)]))
        }
        Format::Npz => npz::read(file),
        Format::Safetensors => safetensors::read(file, size),
    });
    tensors.map_err(|error| error.in_file(path.display()))
}

pub(crate) fn write(path: &Path, tensors: &Tensors) -> Result<()> {
    let format = Format::for_writing(path, tensors.len())?;
    tensors.iter().try_for_each(|(name, tensor)| format.check(name, tensor.dtype()))?;
    let outcome = write_durably(path, |file| {
        let mut writer = BufWriter::new(&*file);
        match format {
            Format::Npy => tensors.iter().try_for_each(|(_, x)| npy::write(&mut writer, x)),
            Format::Npz => npz::write(&mut writer, tensors),
            Format::Safetensors => safetensors::write(&mut writer, tensors, &Default::default()),
        }?;
        writer.flush()
    });
    outcome.map_err(|cause| Error::io(format_args!("write {}", path.display()), cause))
}

fn unreadable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::invalid("the file is truncated"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => {
            Error::invalid(format!("the file is damaged: {cause}"))
        }
        _ => Error::io("read the file", cause),
    }
}
