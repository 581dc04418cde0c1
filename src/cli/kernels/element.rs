//! The types of an array's elements, and their values.

use std::fmt;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
use npyz::DType;
use serde::{Serialize, Serializer};

#[derive(Clone, Copy)]
pub struct ElementType {
    /// The name on the command line.
    pub name: &'static str,
    /// The name in NumPy or in `ml_dtypes`.
    pub numpy_name: &'static str,
    /// The type in a `.npy` header.
    pub code: &'static str,
    pub bytes: usize,
    /// The default relative and absolute tolerances, which are those of `torch.testing`.
    pub tolerance: (f64, f64),
    decode: fn([u8; 16]) -> Number,
}

const fn exact(name: &'static str, numpy_name: &'static str, code: &'static str) -> ElementType {
    let bytes = (code.as_bytes()[2] - b'0') as usize;
    let decode = |bits| Number::Integer(i128::from_le_bytes(bits));
    ElementType { name, numpy_name, code, bytes, tolerance: (0.0, 0.0), decode }
}

fn first<const N: usize>(bits: [u8; 16]) -> [u8; N] {
    std::array::from_fn(|index| bits[index])
}

pub const TYPES: [ElementType; 13] = [
    ElementType {
        tolerance: (1e-3, 1e-5),
        decode: |bits| Number::Float(f16::from_le_bytes(first(bits)).into()),
        ..exact("f16", "float16", "<f2")
    },
    // NumPy has no such type, and saves the arrays of `ml_dtypes` as pairs of bytes.
    ElementType {
        tolerance: (1.6e-2, 1e-5),
        decode: |bits| Number::Float(bf16::from_le_bytes(first(bits)).into()),
        ..exact("bf16", "bfloat16", "<V2")
    },
    ElementType {
        tolerance: (1.3e-6, 1e-5),
        decode: |bits| Number::Float(f32::from_le_bytes(first(bits)).into()),
        ..exact("f32", "float32", "<f4")
    },
    ElementType {
        tolerance: (1e-7, 1e-7),
        decode: |bits| Number::Float(f64::from_le_bytes(first(bits))),
        ..exact("f64", "float64", "<f8")
    },
    exact("i8", "int8", "|i1"),
    exact("i16", "int16", "<i2"),
    exact("i32", "int32", "<i4"),
    exact("i64", "int64", "<i8"),
    exact("u8", "uint8", "|u1"),
    exact("u16", "uint16", "<u2"),
    exact("u32", "uint32", "<u4"),
    exact("u64", "uint64", "<u8"),
    exact("bool", "bool", "|b1"),
];

impl ElementType {
    pub fn named(name: &str) -> Result<Self> {
        let found = TYPES.into_iter().find(|it| name == it.name || name == it.numpy_name);
        found.with_context(|| {
            format!("{name:?} is not one of {}", TYPES.map(|it| it.name).join(", "))
        })
    }

    /// `dtype` must not be big-endian.
    pub fn of(dtype: &DType) -> Result<Self> {
        let code = if let DType::Plain(plain) = dtype { plain.to_string() } else { String::new() };
        let found = TYPES.into_iter().find(|it| code.get(1..) == Some(&it.code[1..]));
        found.with_context(|| format!("elements of type {} cannot be compared", dtype.descr()))
    }

    pub fn values(self, data: &[u8]) -> impl Iterator<Item = Number> {
        data.chunks_exact(self.bytes).map(move |element| {
            let is_negative = self.name.starts_with('i') && element[self.bytes - 1] >= 0x80;
            let mut bits = [if is_negative { 0xFF } else { 0 }; 16];
            bits[..self.bytes].copy_from_slice(element);
            (self.decode)(bits)
        })
    }
}

/// Returns the bits of the nearest 16-bit float. `round` gives those bits, and their value.
pub fn parse_half(text: &str, round: impl FnOnce(f64) -> (u16, f64)) -> Result<u16> {
    let value: f64 = text.parse()?;
    let (bits, rounded) = round(value);
    ensure!(rounded.is_finite() || !value.is_finite(), "the number is too large for its type");
    Ok(bits)
}

/// A float cannot hold each 64-bit integer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

#[allow(clippy::cast_precision_loss)]
impl Number {
    pub fn rounded(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Two NaNs are equal, and so are two infinities of one sign. Either is infinitely far from all else.
    pub fn distance(self, other: Self) -> f64 {
        match (self, other, self.rounded(), other.rounded()) {
            (Self::Integer(one), Self::Integer(other), ..) => one.abs_diff(other) as f64,
            (.., one, other) if one.is_finite() && other.is_finite() => (one - other).abs(),
            (.., one, other) if one.is_nan() && other.is_nan() => 0.0,
            (.., one, other) if one.to_bits() == other.to_bits() => 0.0,
            _ => f64::INFINITY,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(formatter),
            Self::Float(value) => write!(formatter, "{value:?}"),
        }
    }
}

/// JSON has no NaN and no infinity, so those become strings.
impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Integer(value) => serializer.serialize_i128(value),
            Self::Float(value) if value.is_finite() => serializer.serialize_f64(value),
            Self::Float(_) => serializer.collect_str(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Number::{Float, Integer};
    use super::*;

    #[test]
    fn each_type_gives_its_value() {
        for (name, bytes, value) in [
            ("f16", &[0x00, 0xC1][..], Float(-2.5)),
            ("bf16", &[0x20, 0xC0], Float(-2.5)),
            ("f32", &(-2.5_f32).to_le_bytes(), Float(-2.5)),
            ("float64", &(-2.5_f64).to_le_bytes(), Float(-2.5)),
            ("i16", &[0xFE, 0xFF], Integer(-2)),
            ("u64", &[0xFF; 8], Integer(u64::MAX.into())),
            ("bool", &[1], Integer(1)),
        ] {
            let values: Vec<_> = ElementType::named(name).unwrap().values(bytes).collect();
            assert_eq!(values, [value], "{name}");
        }
    }

    #[test]
    fn distances_are_exact_for_integers_and_defined_for_all_floats() {
        let (nan, infinity) = (Float(f64::NAN), Float(f64::INFINITY));
        for (one, other, distance) in [
            (Integer(1 << 63), Integer((1 << 63) + 1), 1.0),
            (Integer(1), Float(1.5), 0.5),
            (nan, nan, 0.0),
            (infinity, infinity, 0.0),
            (infinity, Float(f64::NEG_INFINITY), f64::INFINITY),
            (nan, Float(1.0), f64::INFINITY),
        ] {
            assert_eq!(Float(one.distance(other)), Float(distance), "{one} and {other}");
        }
    }
}
