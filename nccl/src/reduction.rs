use std::fmt;

use crate::Element;
use crate::element::as_bytes;

/// NCCL's built-in operators.
///
/// Integers wrap. `f16`, `bf16` and FP8 may round after every step, and the order of the steps
/// depends on the topology, so compare floats with a tolerance.
// The discriminants are those of `ncclRedOp_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ncclRedOp_t")]
pub enum ReduceOp {
    /// The sum.
    Sum = 0,
    /// The product.
    Prod = 1,
    /// The least value. A NaN is ignored unless all values are NaN.
    Min = 3,
    /// The greatest value. A NaN is ignored unless all values are NaN.
    Max = 2,
    /// The mean. Integers are summed, then divided, rounding toward zero. Floats are first
    /// multiplied by 1/n rounded to their type, then summed.
    Avg = 4,
}

/// Each rank multiplies its input by its own scalar, and the products are summed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias = "ncclRedOpCreatePreMulSum", alias = "ncclRedOpDestroy")]
pub struct PreMulSum<T>(pub T);

/// What a reducing collective takes as its operator: a [`ReduceOp`], or a [`PreMulSum`] of the
/// buffers' element type.
pub trait Reduction<T: Element>: sealed::Sealed {}

impl<T: Element> Reduction<T> for ReduceOp {}
impl<T: Element> Reduction<T> for PreMulSum<T> {}

pub(crate) mod sealed {
    pub trait Sealed {
        /// The operator, and the bytes of its scalar at the start of a word.
        fn parts(self) -> (super::ReductionKind, u64);
    }
}

impl sealed::Sealed for ReduceOp {
    #[inline]
    fn parts(self) -> (ReductionKind, u64) {
        (ReductionKind::BuiltIn(self), 0)
    }
}

impl<T: Element> sealed::Sealed for PreMulSum<T> {
    fn parts(self) -> (ReductionKind, u64) {
        let mut word = [0; 8];
        word[..size_of::<T>()].copy_from_slice(as_bytes(&[self.0]));
        (ReductionKind::PreMulSum, u64::from_ne_bytes(word))
    }
}

/// A [`Reduction`] as the flight recorder keeps it: without its scalar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReductionKind {
    /// A [`ReduceOp`].
    BuiltIn(ReduceOp),
    /// A [`PreMulSum`].
    PreMulSum,
}

/// The name in lower case: `sum`, `avg`, `premulsum`.
impl fmt::Display for ReductionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn(op) => f.pad(&format!("{op:?}").to_lowercase()),
            Self::PreMulSum => f.pad("premulsum"),
        }
    }
}
