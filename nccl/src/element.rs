use std::fmt;

/// A type that device buffers hold and collectives carry.
///
/// # Safety
///
/// The type must have the size of [`TYPE`](Self::TYPE), an alignment no greater than that size and
/// no padding, and every bit pattern must be a valid value: peers can send anything.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// How NCCL treats values of this type.
    const TYPE: DataType;
}

/// The element types of NCCL.
// The discriminants are those of `ncclDataType_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ncclDataType_t")]
pub enum DataType {
    /// `i8`.
    I8 = 0,
    /// `u8`.
    U8 = 1,
    /// `i32`.
    I32 = 2,
    /// `u32`.
    U32 = 3,
    /// `i64`.
    I64 = 4,
    /// `u64`.
    U64 = 5,
    /// IEEE half precision: `half::f16`.
    F16 = 6,
    /// bfloat16: `half::bf16`.
    BF16 = 9,
    /// `f32`.
    F32 = 7,
    /// `f64`.
    F64 = 8,
    /// [`F8E4M3`].
    F8E4M3 = 10,
    /// [`F8E5M2`].
    F8E5M2 = 11,
}

impl DataType {
    /// Indexed by discriminant.
    pub(crate) const ALL: [Self; 12] = {
        use DataType::{BF16, F16, F32, F64, I8, I32, I64, U8, U32, U64};
        [
            I8,
            U8,
            I32,
            U32,
            I64,
            U64,
            F16,
            F32,
            F64,
            BF16,
            Self::F8E4M3,
            Self::F8E5M2,
        ]
    };

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// `T::TYPE`. A wrong size, the likeliest slip in an `unsafe impl`, stops the build.
    pub(crate) const fn of<T: Element>() -> Self {
        const {
            assert!(
                size_of::<T>() == T::TYPE.size(),
                "an Element must have the size of its TYPE"
            )
        };
        T::TYPE
    }

    #[inline]
    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }
}

/// The name in lower case: `f32`, `bf16`, `f8e4m3`.
impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// It only carries bits, and compares by them. Any NCCL can move it; reducing it needs
        /// NCCL 2.24 and compute capability 9.0, and `PreMulSum` also a second rank.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The value with this encoding.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The encoding of this value.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }
    };
}

fp8! {
    /// An 8-bit float with 4 exponent bits and 3 mantissa bits, and no infinities.
    F8E4M3
}
fp8! {
    /// An 8-bit float with 5 exponent bits and 2 mantissa bits.
    F8E5M2
}

macro_rules! elements {
    ($($ty:ty => $variant:ident),*) => {$(
        // SAFETY: a plain number of the size of its `DataType`, valid for any bits.
        unsafe impl Element for $ty {
            const TYPE: DataType = DataType::$variant;
        }
    )*};
}

elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(f32 => F32, f64 => F64, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2);
#[cfg(feature = "half")]
elements!(half::f16 => F16, half::bf16 => BF16);

pub(crate) fn as_bytes<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: an `Element` has no padding, so all these bytes are initialised.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
