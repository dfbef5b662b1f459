//! Live values: where they are, and who owns them.

use super::machine::{Machine, read_memory, read_register, read_stored};
use super::{ExitError, ReadError, Register, Representation, Value};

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
        let base_plus = |base, offset: i32| {
            read_register(machine, base).map(|base| (base as u64).wrapping_add(offset as u64))
        };
        Ok(self.representation.decode(match self.location {
            Location::Register(register) => read_register(machine, register)?,
            Location::Stack(base, offset) => read_memory(machine, base_plus(base, offset)?, size)?,
            Location::Address(base, offset) => base_plus(base, offset)?.into(),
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
