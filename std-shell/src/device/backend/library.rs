//! A GPU vendor's library, opened at run time, and the macros that declare and call its functions.

#![allow(unsafe_code, reason = "opens libraries")]

use std::error::Error;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use jitport_core::internal::Escaped;
use jitport_core::platform::PlatformError;

/// Why a GPU vendor's library cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// It is not installed, or the system's loader refuses it.
    #[error("cannot load {what}: {}", Escaped(reason.as_bytes()))]
    #[non_exhaustive]
    Library {
        /// The product, such as "NVIDIA's driver".
        what: &'static str,
        /// The loader's own words.
        reason: String,
    },
    /// It is too old, or is some other library.
    #[error("{} has no function {name}", Escaped(path.as_os_str().as_encoded_bytes()))]
    #[non_exhaustive]
    Function {
        /// The library, as it was asked for.
        path: PathBuf,
        /// The first function that it lacks.
        name: &'static str,
    },
    /// It loaded and would not start, most often for want of a GPU or its kernel driver.
    #[error(transparent)]
    Refused(#[from] PlatformError),
}

/// A library that is never closed, because GPU runtimes leave threads and exit handlers behind.
pub(super) struct Library {
    library: ManuallyDrop<libloading::Library>,
    path: PathBuf,
}

impl Library {
    /// # Safety
    ///
    /// The library's initializers run.
    pub(super) unsafe fn open(what: &'static str, path: &Path) -> Result<Self, LoadError> {
        let refusal = |reason| LoadError::Library { what, reason };
        if cfg!(not(target_pointer_width = "64")) {
            return Err(refusal("it needs a 64-bit process".into()));
        }
        // SAFETY: the caller vouches for the library.
        match unsafe { libloading::Library::new(path) } {
            Ok(library) => Ok(Self { library: ManuallyDrop::new(library), path: path.into() }),
            Err(error) => Err(refusal(error.source().unwrap_or(&error).to_string())),
        }
    }

    /// # Safety
    ///
    /// `F` is the type of a pointer to the function.
    pub(super) unsafe fn function<F: Copy>(&self, name: &'static str) -> Result<F, LoadError> {
        // SAFETY: the caller vouches for the type, and the library outlives any copy.
        let found = unsafe { self.library.get::<F>(name) };
        found.map(|found| *found).map_err(|_| LoadError::Function { path: self.path.clone(), name })
    }
}

/// The text in a buffer that a library has filled, which need not end in a NUL.
pub(super) fn text_in(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// Declares a library's constants. The tests define a macro of the same name, which checks each
/// constant against the C header.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(super) const $name: $type = $value;)*
    };
}

/// Declares `Api`, a table of a library's functions. The tests redefine this macro too.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        pub(super) struct Api {
            $(pub(super) $name: unsafe extern "C" fn($($argument: $type),*) $(-> $result)?,)*
            /// The fork generation of the process that opened the library.
            opened_in: u32,
        }

        impl Api {
            /// # Safety
            ///
            /// `library` is the one that these declarations describe.
            pub(super) unsafe fn bind(library: &super::Library) -> Result<Self, super::LoadError> {
                let opened_in = $crate::os::generation();
                // SAFETY: the caller vouches that each function has the type of its field.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* opened_in }) }
            }

            /// Refuses `call` in a forked child, which shares the driver's descriptors with its
            /// parent.
            pub(super) fn check_process(&self, call: &'static str) -> Result<(), $crate::PlatformError> {
                let reason = "the GPU belongs to the process that this one was forked from";
                let is_ours = self.opened_in == $crate::os::generation();
                is_ours.then_some(()).ok_or($crate::PlatformError::new(call, libc::EPERM, reason))
            }
        }
    };
}

/// Calls a function of an `Api`, and has the `checked` in scope turn its status into a `Result`.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $api.check_process(stringify!($name))
            .and_then(|()| checked(stringify!($name), ($api.$name)($($argument),*)))
    };
}

pub(super) use {call, constants, functions};
