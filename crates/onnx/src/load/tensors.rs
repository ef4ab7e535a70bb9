//! From `TensorProto` to `Literal`. Large tensors stay in their files.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use tremula_ir::{
    Buffer, DType, Error, Literal, Result, Scalar, Tensor, Type, WeightFile, ensure, interrupt,
};

use super::file::ModelFile;
use crate::frame::require_supported_rank;
use crate::packing::{is_packed, stored_size, unpack};
use crate::proto::{DataLocation, TensorProto};

/// Smaller tensors are kept in memory, where passes can look at them.
const MIN_BYTES_IN_FILE: usize = 4 << 10;

/// Hashing this much takes about as long as starting a thread is worth.
const BYTES_PER_THREAD: usize = 1 << 20;

/// A constant that has been checked, but perhaps not yet read.
pub(super) enum Stored<'a> {
    Ready(Literal),
    Raw(Type, &'a [u8]),
    InFile(Type, Arc<WeightFile>, u64),
}

impl Stored<'_> {
    pub fn ty(&self) -> &Type {
        match self {
            Self::Ready(literal) => literal.ty(),
            Self::Raw(ty, _) | Self::InFile(ty, ..) => ty,
        }
    }

    pub fn read(self) -> Result<Literal> {
        match self {
            Self::Ready(literal) => Ok(literal),
            Self::Raw(ty, bytes) if is_packed(&ty) => unpack(ty, bytes).map(Literal::new),
            Self::InFile(ty, file, offset) if is_packed(&ty) => {
                let mut stored = Buffer::zeroed(stored_size(&ty))?;
                file.read_at(offset, &mut stored)?;
                unpack(ty, &stored).map(Literal::new)
            }
            Self::Raw(ty, bytes) => Ok(Tensor::from_bytes(ty.dtype, &ty.shape, bytes)?.into()),
            Self::InFile(ty, file, offset) => {
                let is_small = ty.bytes() < MIN_BYTES_IN_FILE;
                let literal = Literal::in_file(ty, file, offset)?;
                if is_small { literal.evaluate().map(Literal::new) } else { Ok(literal) }
            }
        }
    }
}

/// Reads and hashes every constant, on up to `threads` threads.
pub(super) fn read_all(
    constants: Vec<Option<Stored<'_>>>,
    threads: usize,
) -> Result<Vec<Option<Literal>>> {
    let mut literals: Vec<_> = constants.iter().map(|_| None).collect();
    let jobs = constants.into_iter().zip(&mut literals);
    let mut jobs: Vec<_> = jobs.filter_map(|(stored, literal)| Some((stored?, literal))).collect();
    // The largest are taken first, so that the threads finish together.
    jobs.sort_by_key(|(stored, _)| stored.ty().bytes());
    let bytes = jobs.iter().map(|(stored, _)| stored.ty().bytes()).fold(0, usize::saturating_add);
    let jobs = Mutex::new(jobs);
    let next_job = || jobs.lock().unwrap_or_else(PoisonError::into_inner).pop();
    let work = || {
        while let Some((stored, literal)) = next_job() {
            *literal = Some(interrupt::check().and_then(|()| stored.read()));
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(bytes / BYTES_PER_THREAD) {
            // If no thread can be started, this one does the work.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    literals.into_iter().map(Option::transpose).collect()
}

/// Finds the elements of tensors.
pub(super) struct TensorReader<'a> {
    model: Option<&'a ModelFile>,
    external: HashMap<&'a str, Arc<WeightFile>>,
}

impl<'a> TensorReader<'a> {
    pub fn new(model: Option<&'a ModelFile>) -> Self {
        Self { model, external: HashMap::new() }
    }

    /// Checks that `tensor`, which is of `dtype`, has as many elements as it claims.
    pub fn locate(&mut self, tensor: &'a TensorProto, dtype: DType) -> Result<Stored<'a>> {
        require_supported_rank(tensor.dims.len())?;
        ensure!(tensor.segment.is_none(), "a tensor is stored in segments, which no tool writes");
        let shape = tensor.dims.iter().map(|&size| usize::try_from(size).ok());
        let negative = || Error::invalid(format!("a tensor has the shape {:?}", tensor.dims));
        let ty =
            Type { dtype, shape: shape.collect::<Option<_>>().ok_or_else(negative)? }.checked()?;
        if tensor.data_location() == DataLocation::External {
            return self.locate_external(tensor, ty);
        }
        let Some(raw) = tensor.raw_data.as_ref().filter(|raw| !raw.is_empty()) else {
            return Ok(Stored::Ready(from_typed_field(tensor, ty)?.into()));
        };
        let bytes = stored_size(&ty);
        ensure!(raw.len() == bytes, "a {ty} tensor takes {bytes} bytes, not {}", raw.len());
        let model = self.model.filter(|_| raw.len() >= MIN_BYTES_IN_FILE);
        Ok(match model.and_then(|model| Some((model, model.offset_of(raw)?))) {
            Some((model, offset)) => Stored::InFile(ty, model.weights.clone(), offset),
            None => Stored::Raw(ty, raw),
        })
    }

    fn locate_external(&mut self, tensor: &'a TensorProto, ty: Type) -> Result<Stored<'a>> {
        let entry = |key: &str| {
            tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
        };
        let number = |key: &str, default: u64| {
            let bad = |text| Error::invalid(format!("external data has the {key} {text:?}"));
            entry(key).map_or(Ok(default), |text| text.parse().map_err(|_| bad(text)))
        };
        let location =
            entry("location").ok_or_else(|| Error::invalid("external data has no location"))?;
        let bytes = stored_size(&ty) as u64;
        let (offset, length) = (number("offset", 0)?, number("length", bytes)?);
        ensure!(length == bytes, "a {ty} tensor takes {bytes} bytes, not {length}");
        let file = self.external_file(location)?;
        let size = file.size();
        if offset.checked_add(length).is_none_or(|end| end > size) {
            let problem = format!("{length} bytes from offset {offset} do not fit in {location:?}");
            return Err(
                Error::invalid(problem).hint(format!("it has {size} bytes: is it truncated?"))
            );
        }
        Ok(Stored::InFile(ty, file, offset))
    }

    fn external_file(&mut self, location: &'a str) -> Result<Arc<WeightFile>> {
        if let Some(file) = self.external.get(location) {
            return Ok(file.clone());
        }
        let model = self.model.ok_or_else(|| {
            Error::input(format!("the model keeps data in {location:?}, but its folder is unknown"))
                .hint("open the model by its path")
        })?;
        let file = model.open_external(location)?;
        self.external.insert(location, file.clone());
        Ok(file)
    }
}

/// The elements of a tensor that has no raw data.
fn from_typed_field(tensor: &TensorProto, ty: Type) -> Result<Tensor> {
    fn integers<T: Copy + Into<i128>>(elements: &[T], ty: Type) -> Result<Tensor> {
        require_count(elements.len(), &ty)?;
        Tensor::from_fn(ty, |index| Ok(Scalar::Int(elements[index].into())))
    }
    fn require_count(found: usize, ty: &Type) -> Result<()> {
        ensure!(found == ty.count(), "a {ty} tensor has {} elements, not {found}", ty.count());
        Ok(())
    }
    match ty.dtype {
        DType::F32 => require_count(tensor.float_data.len(), &ty)
            .and_then(|()| Tensor::new(&ty.shape, &tensor.float_data)),
        DType::F64 => require_count(tensor.double_data.len(), &ty)
            .and_then(|()| Tensor::new(&ty.shape, &tensor.double_data)),
        DType::I64 => integers(&tensor.int64_data, ty),
        DType::U32 | DType::U64 => integers(&tensor.uint64_data, ty),
        DType::F16 | DType::BF16 => {
            let bits = integers(&tensor.int32_data, ty.with_dtype(DType::U16))?;
            Tensor::from_buffer(ty, bits.into_buffer()?)
        }
        DType::Bool | DType::I8 | DType::I16 | DType::I32 | DType::U8 | DType::U16 => {
            integers(&tensor.int32_data, ty)
        }
        // An entry holds two or four elements if that many fill a byte, and otherwise one.
        _ if ty.dtype.bits() <= 4 => {
            let bytes = integers(&tensor.int32_data, Type::new(DType::U8, &[stored_size(&ty)]))?;
            unpack(ty, bytes.as_bytes())
        }
        _ => {
            let bits = integers(&tensor.int32_data, ty.with_dtype(DType::U8))?;
            Tensor::from_buffer(ty, bits.into_buffer()?)
        }
    }
}
