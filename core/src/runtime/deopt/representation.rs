//! What a value's bits mean.

use crate::runtime::Key;

/// What a value's bits mean. Bits beyond its [`size`](Self::size) are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the numbers are Rust's types of those names")]
pub enum Representation {
    /// A machine word that is a [`Key`], or zero.
    Object,
    /// The lowest bit of a byte.
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F32,
    F64,
    /// 128 bits: a vector, or a wide integer.
    V128,
}

impl Representation {
    /// How many bytes it takes.
    pub const fn size(self) -> usize {
        match self {
            Self::Object => size_of::<usize>(),
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::V128 => 16,
        }
    }

    pub(super) fn decode(self, bits: u128) -> Value {
        match self {
            Self::Object => Value::Object(Key::new(bits as usize)),
            Self::Bool => Value::Bool(bits & 1 == 1),
            Self::I8 => Value::Signed((bits as i8).into()),
            Self::I16 => Value::Signed((bits as i16).into()),
            Self::I32 => Value::Signed((bits as i32).into()),
            Self::I64 => Value::Signed(bits as i64),
            Self::U8 => Value::Unsigned((bits as u8).into()),
            Self::U16 => Value::Unsigned((bits as u16).into()),
            Self::U32 => Value::Unsigned((bits as u32).into()),
            Self::U64 => Value::Unsigned(bits as u64),
            Self::F32 => Value::F32(f32::from_bits(bits as u32)),
            Self::F64 => Value::F64(f64::from_bits(bits as u64)),
            Self::V128 => Value::V128(bits),
        }
    }
}

/// A value that has been read.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// Its location is [`Location::Dead`](super::Location::Dead).
    Dead,
    /// An object, or none if the word was zero.
    Object(Option<Key>),
    /// A truth value.
    Bool(bool),
    /// A signed integer of any size.
    Signed(i64),
    /// An unsigned integer of any size.
    Unsigned(u64),
    /// A single-precision number.
    F32(f32),
    /// A double-precision number.
    F64(f64),
    /// 128 bits.
    V128(u128),
}
