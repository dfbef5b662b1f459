//! Libraries in an executor.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use jitport_core::connection::sps::DecodeError;
use jitport_core::internal::executor::names;
use jitport_core::platform::Addr;

use super::{ControllerError, Remote};

/// A library that the executor has opened, or its process. The protocol has no way to close one.
#[derive(Clone, Debug)]
pub struct Library {
    remote: Remote,
    handle: Addr,
}

impl Remote {
    /// Opens a shared library in the executor, as `dlopen` would there.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Library, ControllerError> {
        let (manager, path) =
            (self.require_symbol(names::DYLIB_INSTANCE[0])?, path.as_ref().as_os_str());
        let handle = self.call_for_expected(names::OPEN[0], (manager, path.as_bytes(), 0u64))?;
        Ok(Library { remote: self.clone(), handle })
    }

    /// The executor's process: its C library, and every library that was opened.
    pub fn process(&self) -> Result<Library, ControllerError> {
        self.open("")
    }
}

impl Library {
    /// The address of the symbol `name`, if there is one.
    pub fn lookup(&self, name: &str) -> Result<Option<Addr>, ControllerError> {
        let Self { remote, handle } = self;
        let optional = [(name, false)];
        let (count, answer): (u64, Option<Addr>) = if remote.symbol(names::RESOLVE[1]).is_some() {
            let manager = remote.require_symbol(names::DYLIB_INSTANCE[1])?;
            remote.call_for_expected(names::RESOLVE[1], (manager, handle, optional))?
        } else {
            // LLVM 22 adds two bytes of flags.
            let (count, answer): (u64, Option<(Addr, u16)>) =
                remote.call_for_expected(names::RESOLVE[0], (handle, optional))?;
            (count, answer.map(|(addr, _)| addr))
        };
        match count {
            1 => Ok(answer.filter(|addr| !addr.is_null())),
            _ => Err(DecodeError::Invalid("other symbols than were asked for").into()),
        }
    }
}
