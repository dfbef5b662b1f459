//! Live values: where they are, what their bits mean, and who owns them.

use super::machine::{Machine, read_memory, read_register, read_stored};
use super::{ExitError, ReadError, Register};
use crate::runtime::Key;

/// Where a value is when its exit is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// In the low bits of a register.
    Register(Register),
    /// In memory, this many bytes from where a general register points.
    Stack(Register, i32),
    /// It is itself the address this many bytes from where a general register points.
    Address(Register, i32),
    /// At this offset in the bytes that the code stored and passed to a helper.
    Stored(u32),
    /// It is the low bits of this.
    Constant(u64),
    /// Nowhere: nothing will look at it.
    Dead,
}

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

    fn decode(self, bits: u128) -> Value {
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

/// What compiled code holds of an object's reference count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ownership {
    /// The value is not counted: a number, or an object that is immortal or traced.
    #[default]
    Uncounted,
    /// Something else keeps the object alive.
    Borrowed,
    /// One reference, which the exit must hand on or release.
    Owned,
}

/// A value that has been read.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// Its location is [`Location::Dead`].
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

/// One entry in an exit's list of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveValue {
    /// Where it is.
    pub location: Location,
    /// What its bits mean.
    pub representation: Representation,
    /// Whether it carries a reference.
    pub ownership: Ownership,
    /// How many slots of the exit's frames hold it.
    pub uses: u16,
}

impl LiveValue {
    /// Reads the value from stopped code.
    pub fn read(&self, machine: &(impl Machine + ?Sized)) -> Result<Value, ReadError> {
        let size = self.representation.size();
        let beside = |base, offset: i32| {
            read_register(machine, base).map(|base| (base as u64).wrapping_add(offset as u64))
        };
        Ok(self.representation.decode(match self.location {
            Location::Register(register) => read_register(machine, register)?,
            Location::Stack(base, offset) => read_memory(machine, beside(base, offset)?, size)?,
            Location::Address(base, offset) => beside(base, offset)?.into(),
            Location::Stored(offset) => read_stored(machine, offset, size)?,
            Location::Constant(bits) => bits.into(),
            Location::Dead => return Ok(Value::Dead),
        }))
    }

    pub(super) fn check(&self) -> Result<(), ExitError> {
        let Self { location, representation, ownership, .. } = *self;
        let room = match location {
            Location::Stack(base, _) | Location::Address(base, _) if base.is_vector() => {
                return Err(ExitError::VectorAsBase(base));
            }
            Location::Register(register) if !register.is_vector() => 8,
            Location::Address(..) | Location::Constant(_) => 8,
            _ => usize::MAX,
        };
        if representation.size() > room {
            return Err(ExitError::TooNarrow { representation, size: room });
        }
        if matches!(location, Location::Stored(offset) if offset > MAX_STORED_OFFSET) {
            return Err(ExitError::TooMany { what: "stored bytes", limit: MAX_STORED_OFFSET });
        }
        let can_count = representation == Representation::Object && location != Location::Dead;
        if ownership != Ownership::Uncounted && !can_count {
            return Err(ExitError::NotCountable);
        }
        Ok(())
    }
}

/// Low enough that the end of a value can be worked out on a 32-bit host.
const MAX_STORED_OFFSET: u32 = 1 << 30;
