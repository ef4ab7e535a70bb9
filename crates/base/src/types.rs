//! The type of a tensor: its element type and a concrete shape.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{DType, Error, Result, ensure};

/// One number for each axis: sizes, or a list of axes.
pub type Shape = SmallVec<[usize; 4]>;

/// No machine holds a tensor this large, and sums of such sizes stay far from overflow.
const MAX_BYTES: usize = 1 << (usize::BITS * 3 / 4 - 2);

/// The most axes that NumPy and PyTorch allow.
const MAX_RANK: usize = 64;

/// An element type and a shape, written `float32[2,3]`.
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    /// The type of each element.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Shape,
}

impl Type {
    /// The type of tensors of `dtype` and `shape`.
    #[inline]
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: Shape::from_slice(shape) }
    }

    /// The type itself, or an error if its rank or its size is beyond any use.
    pub fn checked(self) -> Result<Self> {
        self.check().map(|()| self)
    }

    /// As [`checked`](Self::checked), on a reference.
    pub fn check(&self) -> Result<()> {
        let rank = self.rank();
        ensure!(rank <= MAX_RANK, "a tensor has {rank} axes; the limit is {MAX_RANK}");
        let mut sizes = self.shape.iter();
        let bytes =
            sizes.try_fold(self.dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
        ensure!(bytes.is_some_and(|bytes| bytes <= MAX_BYTES), "a {self} tensor is too large");
        Ok(())
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// The same shape with other elements.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(dtype, &self.shape)
    }

    /// The same elements in another shape.
    pub fn with_shape(&self, shape: &[usize]) -> Self {
        Self::new(self.dtype, shape)
    }
}

// Compiling clones types all the time, and a derived clone copies the shape size by size.
impl Clone for Type {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(self.dtype, &self.shape)
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<String> = self.shape.iter().map(usize::to_string).collect();
        write!(f, "{}[{}]", self.dtype, sizes.join(","))
    }
}

impl FromStr for Type {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (dtype, sizes) = text.trim().strip_suffix(']')?.split_once('[')?;
            let sizes = sizes.split(',').map(str::trim).filter(|size| !size.is_empty());
            let shape = sizes.map(|size| size.parse().ok()).collect::<Option<_>>()?;
            Some(Self { dtype: DType::from_name(dtype)?, shape })
        };
        let problem = || Error::invalid(format!("{text:?} is not a type such as float32[2,3]"));
        parse().ok_or_else(problem)?.checked()
    }
}
