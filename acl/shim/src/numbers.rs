//! Sizes of data types, and conversions of half-precision floats. These need no device.

const HALF_INFINITY: u16 = 0x7C00;
/// The value of the lowest bit of a subnormal half, which is 2 to the power of -24.
const HALF_UNIT: f32 = 1.0 / 16_777_216.0;

/// The bytes of an element of an `aclDataType`, if an element has whole bytes.
pub fn element_size(data_type: i32) -> Option<usize> {
    Some(match data_type {
        2 | 4 | 12 | 34..=37 => 1,
        1 | 6 | 7 | 27 => 2,
        0 | 3 | 8 | 33 => 4,
        9..=11 | 16 => 8,
        17 => 16,
        _ => return None,
    })
}

pub fn data_type_size(data_type: i32) -> usize {
    match data_type {
        // Undefined, and strings.
        -1 | 13 => 0,
        // Integers of 4 bits and of 1 bit.
        29 | 30 => 1,
        _ => element_size(data_type).unwrap_or(8),
    }
}

pub fn from_half(half: u16) -> f32 {
    let (exponent, fraction) = (u32::from(half >> 10 & 0x1F), half & 0x3FF);
    let magnitude = match exponent {
        0 => f32::from(fraction) * HALF_UNIT,
        0x1F if fraction == 0 => f32::INFINITY,
        0x1F => f32::NAN,
        _ => f32::from_bits((exponent + 112) << 23 | u32::from(fraction) << 13),
    };
    if half >> 15 == 0 { magnitude } else { -magnitude }
}

/// Rounds to the nearest half, and to the even one in a tie.
pub fn to_half(value: f32) -> u16 {
    let (sign, magnitude) = (u16::from(value.is_sign_negative()) << 15, value.abs());
    if value.is_nan() {
        return sign | HALF_INFINITY | 0x200;
    }
    let bits = if magnitude < 1024.0 * HALF_UNIT {
        // The lowest bit of this sum has the value of HALF_UNIT, so the addition does the rounding.
        (magnitude + 0.5).to_bits() - 0.5_f32.to_bits()
    } else {
        let rebased = magnitude.to_bits() - (112 << 23);
        (rebased + 0xFFF + (rebased >> 13 & 1)) >> 13
    };
    sign | u16::try_from(bits).unwrap_or(u16::MAX).min(HALF_INFINITY)
}

/// Exports these conversions under CANN's names.
#[macro_export]
macro_rules! export_numbers {
    () => {
        #[unsafe(no_mangle)]
        pub extern "C" fn aclDataTypeSize(data_type: i32) -> usize {
            $crate::numbers::data_type_size(data_type)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn aclFloat16ToFloat(half: u16) -> f32 {
            $crate::numbers::from_half(half)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn aclFloatToFloat16(value: f32) -> u16 {
            $crate::numbers::to_half(value)
        }
    };
}
