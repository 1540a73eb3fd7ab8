use std::ffi::c_void;
use std::fmt;
use std::str::FromStr;

use crate::{DeviceBuffer, DeviceSlice, DeviceSliceMut, Error, Result};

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
    /// Every type, in the order of NCCL's numbers for them.
    pub const ALL: &[Self] = {
        use DataType::{BF16, F16, F32, F64, I8, I32, I64, U8, U32, U64};
        &[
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
    #[inline]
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

/// Takes the name that it displays as, or those of NCCL and PyTorch (`float32`, `half`,
/// `torch.bfloat16`, `float8_e4m3fn`), in any letter case.
impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_lowercase().replace('_', "");
        let bare = name.strip_prefix("torch.").or(name.strip_prefix("nccl"));
        Ok(match bare.unwrap_or(&name) {
            "i8" | "int8" | "char" => Self::I8,
            "u8" | "uint8" => Self::U8,
            "i32" | "int32" | "int" => Self::I32,
            "u32" | "uint32" => Self::U32,
            "i64" | "int64" | "long" => Self::I64,
            "u64" | "uint64" => Self::U64,
            "f16" | "fp16" | "float16" | "half" => Self::F16,
            "bf16" | "bfloat16" => Self::BF16,
            "f32" | "fp32" | "float32" | "float" => Self::F32,
            "f64" | "fp64" | "float64" | "double" => Self::F64,
            "f8e4m3" | "fp8e4m3" | "float8e4m3" | "float8e4m3fn" => Self::F8E4M3,
            "f8e5m2" | "fp8e5m2" | "float8e5m2" => Self::F8E5M2,
            _ => {
                let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
                return Err(Error::invalid(format!(
                    "{text:?} is not an element type of NCCL, which has {}",
                    names.join(", ")
                )));
            }
        })
    }
}

/// An element whose type is chosen at run time.
///
/// As a type parameter it makes a [`DynBuffer`](crate::DynBuffer) and its views. As a value it is
/// what fills such a view, or scales it in a [`PreMulSum`](crate::PreMulSum).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dyn {
    data_type: DataType,
    /// Zero behind the value.
    bytes: [u8; 8],
}

impl Dyn {
    /// The zero of `data_type`.
    pub const fn zero(data_type: DataType) -> Self {
        Self {
            data_type,
            bytes: [0; 8],
        }
    }

    /// The value with these bytes, in native order.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless they are exactly one element.
    pub fn from_bytes(data_type: DataType, bytes: &[u8]) -> Result<Self> {
        if bytes.len() != data_type.size() {
            return Err(Error::invalid(format!(
                "one {data_type} takes {} bytes, not {}",
                data_type.size(),
                bytes.len()
            )));
        }
        Ok(Self::padded(data_type, bytes))
    }

    /// The type of the value.
    pub const fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The bytes of the value, in native order.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.data_type.size()]
    }

    /// The bytes of the value at the start of a word.
    #[inline]
    pub(crate) fn word(self) -> u64 {
        u64::from_ne_bytes(self.bytes)
    }

    #[inline]
    fn padded(data_type: DataType, bytes: &[u8]) -> Self {
        let mut value = Self::zero(data_type);
        value.bytes[..bytes.len()].copy_from_slice(bytes);
        value
    }
}

impl<T: Element> From<T> for Dyn {
    #[inline]
    fn from(value: T) -> Self {
        Self::padded(DataType::of::<T>(), as_bytes(&[value]))
    }
}

/// A [`DeviceBuffer`] whose element type is chosen at run time.
///
/// Collectives, copies and loans take it and its views through the same methods as typed ones.
/// Where typed views of different types would not compile, dynamic ones are refused. To mix the two
/// sorts in one call, turn the typed view [`into_dyn`](DeviceSlice::into_dyn).
///
/// ```
/// # use nccl::{Communicator, Config, DataType, DynBuffer, ReduceOp::Sum, Runtime, Stream};
/// # let device = Runtime::emulated(1)?.device(0)?;
/// # let comm = Communicator::init_all(&[device.clone()], &Config::default())?.remove(0);
/// # let stream = Stream::new(&device)?;
/// let data_type: DataType = "bfloat16".parse()?;
/// let mut grads = DynBuffer::zeros_of(&stream, data_type, 1024)?;
/// comm.all_reduce_in_place(&mut grads, Sum).enqueue()?;
/// assert_eq!(grads.to_bytes()?, [0; 2048]);
/// # Ok::<(), nccl::Error>(())
/// ```
pub type DynBuffer = DeviceBuffer<Dyn>;

/// A [`DeviceSlice`] whose element type is chosen at run time; see [`DynBuffer`].
pub type DynSlice<'a> = DeviceSlice<'a, Dyn>;

/// A [`DeviceSliceMut`] whose element type is chosen at run time; see
/// [`DynBuffer`].
pub type DynSliceMut<'a> = DeviceSliceMut<'a, Dyn>;

/// What buffers and views hold: any [`Element`], or [`Dyn`]. Code that is generic over this takes
/// typed and dynamic views alike. It is sealed: to add a type, implement `Element`.
pub trait AnyElement: Copy + Send + Sync + 'static + Into<Dyn> + Tagged {
    /// What a pointer to the memory points to: the element, or `c_void` for [`Dyn`].
    type Pointee;
}

impl<T: Element> AnyElement for T {
    type Pointee = T;
}

impl AnyElement for Dyn {
    type Pointee = c_void;
}

pub(crate) use tagged::Tagged;

mod tagged {
    use super::{DataType, Dyn, Element};

    /// Seals `AnyElement`.
    pub trait Tagged {
        /// What a view keeps to know its type. It has no size for an `Element`.
        type Tag: Copy + Send + Sync + Unpin + 'static;

        fn type_of(tag: Self::Tag) -> DataType;
    }

    impl<T: Element> Tagged for T {
        type Tag = ();

        #[inline(always)]
        fn type_of((): ()) -> DataType {
            const { DataType::of::<T>() }
        }
    }

    impl Tagged for Dyn {
        type Tag = DataType;

        #[inline(always)]
        fn type_of(tag: DataType) -> DataType {
            tag
        }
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
