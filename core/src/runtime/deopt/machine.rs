//! Stopped code, as something to read from.

use super::{ReadError, Register};
use crate::platform::Addr;

/// The state of stopped code. A source offers what it has, and a value elsewhere is an error.
///
/// It is implemented by [`Stopped`](super::Stopped), for code that called the trampoline, and by
/// `[u8]`, for code that stored its values and called a helper.
pub trait Machine {
    /// The bits of `register`.
    fn register(&self, register: Register) -> Option<u128> {
        let _ = register;
        None
    }

    /// Fills `into` from the memory at `address`, and says whether it could.
    fn read(&self, address: Addr, into: &mut [u8]) -> bool {
        let _ = (address, into);
        false
    }

    /// The bytes that [`Location::Stored`](super::Location::Stored) refers to.
    fn stored(&self) -> &[u8] {
        &[]
    }
}

impl Machine for [u8] {
    fn stored(&self) -> &[u8] {
        self
    }
}

pub(super) fn read_register(
    machine: &(impl Machine + ?Sized),
    register: Register,
) -> Result<u128, ReadError> {
    machine.register(register).ok_or(ReadError::Register(register))
}

pub(super) fn read_memory(
    machine: &(impl Machine + ?Sized),
    address: u64,
    len: usize,
) -> Result<u128, ReadError> {
    let (address, bytes) = (Addr::new(address), &mut [0; 16][..len]);
    machine.read(address, bytes).then(|| widen(bytes)).ok_or(ReadError::Memory { address, len })
}

pub(super) fn read_stored(
    machine: &(impl Machine + ?Sized),
    offset: u32,
    len: usize,
) -> Result<u128, ReadError> {
    let bytes = machine.stored().get(offset as usize..).and_then(|rest| rest.get(..len));
    bytes.map(widen).ok_or(ReadError::Stored { offset, len })
}

/// The integer that `bytes` are, in the host's byte order.
fn widen(bytes: &[u8]) -> u128 {
    let mut wide = [0; 16];
    let start = if cfg!(target_endian = "little") { 0 } else { wide.len() - bytes.len() };
    wide[start..][..bytes.len()].copy_from_slice(bytes);
    u128::from_ne_bytes(wide)
}
