//! The element types as bit layouts, decoded and rounded from their definitions.

use nccl::DataType;

/// An element type. A value of it is handled as its bits, in the low end of a `u64`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub data_type: DataType,
    pub bytes: usize,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Signed,
    Unsigned,
    Float(Float),
}

/// A binary floating-point layout: the widths of its two fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Float {
    pub exponent: u32,
    pub fraction: u32,
}

pub const E4M3: Float = Float {
    exponent: 4,
    fraction: 3,
};
pub const E5M2: Float = Float {
    exponent: 5,
    fraction: 2,
};
pub const HALF: Float = Float {
    exponent: 5,
    fraction: 10,
};
pub const BRAIN: Float = Float {
    exponent: 8,
    fraction: 7,
};
pub const SINGLE: Float = Float {
    exponent: 8,
    fraction: 23,
};
pub const DOUBLE: Float = Float {
    exponent: 11,
    fraction: 52,
};

pub const FORMATS: [Format; 12] = [
    Format::new(DataType::I8, 1, Class::Signed),
    Format::new(DataType::F16, 2, Class::Float(HALF)),
    Format::new(DataType::I32, 4, Class::Signed),
    Format::new(DataType::F64, 8, Class::Float(DOUBLE)),
    Format::new(DataType::F8E4M3, 1, Class::Float(E4M3)),
    Format::new(DataType::U32, 4, Class::Unsigned),
    Format::new(DataType::I64, 8, Class::Signed),
    Format::new(DataType::BF16, 2, Class::Float(BRAIN)),
    Format::new(DataType::U8, 1, Class::Unsigned),
    Format::new(DataType::F32, 4, Class::Float(SINGLE)),
    Format::new(DataType::U64, 8, Class::Unsigned),
    Format::new(DataType::F8E5M2, 1, Class::Float(E5M2)),
];

impl Format {
    const fn new(data_type: DataType, bytes: usize, class: Class) -> Self {
        Format {
            data_type,
            bytes,
            class,
        }
    }

    pub fn of(data_type: DataType) -> Self {
        FORMATS
            .into_iter()
            .find(|format| format.data_type == data_type)
            .expect("a known type")
    }

    pub fn is_fp8(self) -> bool {
        matches!(self.class, Class::Float(float) if float.is_fp8())
    }

    /// The low bits of `value` that an element holds: wrapping arithmetic.
    pub fn wrap(self, value: i128) -> u64 {
        value as u64 & (u64::MAX >> (64 - 8 * self.bytes))
    }

    /// The value of an integer element.
    pub fn integer(self, bits: u64) -> i128 {
        let modulus = 1i128 << (8 * self.bytes);
        match i128::from(bits) {
            value if self.class == Class::Signed && value >= modulus / 2 => value - modulus,
            value => value,
        }
    }
}

/// The bits of one element in memory. CUDA's hosts are all little-endian.
pub fn bits_of(element: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..element.len()].copy_from_slice(element);
    u64::from_le_bytes(bytes)
}

/// Exact for every exponent of a normal `f64`, which `powi` does not promise.
pub fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The exponent of the leading bit of a normal `f64`.
fn exponent_of(value: f64) -> i32 {
    (value.abs().to_bits() >> 52) as i32 - 1023
}

impl Float {
    pub fn is_fp8(self) -> bool {
        self.exponent + self.fraction == 7
    }

    /// The exponent of the smallest normal value.
    fn min_exponent(self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    fn sign_bit(self) -> u64 {
        1 << (self.exponent + self.fraction)
    }

    /// The bits of the largest finite value. E4M3 has no infinity, and one NaN of each sign.
    fn largest_bits(self) -> u64 {
        match self {
            E4M3 => 0x7e,
            _ => self.sign_bit() - (1 << self.fraction) - 1,
        }
    }

    pub fn largest(self) -> f64 {
        self.decode(self.largest_bits())
    }

    /// The greatest relative error of one rounding.
    pub fn roundoff(self) -> f64 {
        two_to(-1 - self.fraction as i32)
    }

    pub fn decode(self, bits: u64) -> f64 {
        let magnitude = bits & (self.sign_bit() - 1);
        let field = (magnitude >> self.fraction) as i32;
        let fraction = (magnitude % (1 << self.fraction)) as f64 * two_to(-(self.fraction as i32));
        let value = match magnitude.checked_sub(self.largest_bits()) {
            Some(1) if self != E4M3 => f64::INFINITY,
            Some(1..) => f64::NAN,
            _ if field == 0 => fraction * two_to(self.min_exponent()),
            _ => (1.0 + fraction) * two_to(field - 1 + self.min_exponent()),
        };
        if bits & self.sign_bit() == 0 {
            value
        } else {
            -value
        }
    }

    /// The bits of a value that the format holds exactly.
    pub fn encode(self, value: f64) -> u64 {
        let magnitude = if value.is_nan() {
            self.sign_bit() - 1
        } else if value.is_infinite() {
            self.largest_bits() + 1
        } else {
            let exponent = exponent_of(value).max(self.min_exponent());
            let significand = value.abs() / two_to(exponent) * two_to(self.fraction as i32);
            assert_eq!(significand.fract(), 0.0, "{self:?} does not hold {value}");
            (((exponent - self.min_exponent()) as u64) << self.fraction) + significand as u64
        };
        if value < 0.0 {
            magnitude | self.sign_bit()
        } else {
            magnitude
        }
    }

    /// Rounds to nearest, ties to even. FP8 overflows to its largest value, as CUDA converts.
    pub fn round(self, value: f64) -> f64 {
        if self == DOUBLE || value.is_nan() {
            return value;
        }
        let step = two_to(exponent_of(value).max(self.min_exponent()) - self.fraction as i32);
        match (value / step).round_ties_even() * step {
            rounded if rounded.abs() <= self.largest() => rounded,
            _ if self.is_fp8() => self.largest().copysign(value),
            _ => f64::INFINITY.copysign(value),
        }
    }
}

#[test]
fn sixteen_bit_floats_decode_and_encode_as_in_the_half_crate() {
    for bits in 0..=u16::MAX {
        let half = nccl::f16::from_bits(bits).to_f64();
        let brain = nccl::bf16::from_bits(bits).to_f64();
        for (float, value) in [(HALF, half), (BRAIN, brain)] {
            let decoded = float.decode(bits.into());
            assert!(
                decoded == value || decoded.is_nan() && value.is_nan(),
                "{bits:#x}"
            );
            assert!(value.is_nan() || value == 0.0 || float.encode(value) == u64::from(bits));
        }
    }
}

#[test]
fn rounding_agrees_with_the_processor_and_with_the_fp8_definitions() {
    for value in [0.1, -1.0 / 3.0, 16_777_217.0, 16_777_219.0, 1e-42, 1e39] {
        assert_eq!(SINGLE.round(value), f64::from(value as f32));
    }
    assert_eq!((E4M3.largest(), E4M3.decode(1)), (448.0, 1.0 / 512.0));
    assert_eq!(
        (E5M2.largest(), E5M2.decode(0x7c)),
        (57_344.0, f64::INFINITY)
    );
    assert_eq!((E4M3.round(1.0 / 3.0), E4M3.round(-1e9)), (0.34375, -448.0));
}
