//! System errors as the core's.

use jitport_core::platform::PlatformError;
use windows_sys::Win32::Foundation::{
    ERROR_ACCESS_DENIED, ERROR_COMMITMENT_LIMIT, ERROR_DYNAMIC_CODE_BLOCKED, ERROR_INVALID_ADDRESS,
    ERROR_INVALID_PARAMETER, ERROR_NO_SYSTEM_RESOURCES, ERROR_NOT_ENOUGH_MEMORY, ERROR_OUTOFMEMORY,
    GetLastError, WIN32_ERROR,
};

/// The refusal of `call`, which has just failed on this thread.
pub(super) fn refused(call: &'static str) -> PlatformError {
    // SAFETY: this has no preconditions.
    described(call, unsafe { GetLastError() })
}

pub(in crate::os) fn out_of_memory(call: &'static str) -> PlatformError {
    described(call, ERROR_NOT_ENOUGH_MEMORY)
}

/// Whether `error` says that the addresses which were asked for are in use, or are not ours to
/// have.
pub(super) fn is_about_the_address(error: &PlatformError) -> bool {
    matches!(error.code().cast_unsigned(), ERROR_INVALID_ADDRESS | ERROR_INVALID_PARAMETER)
}

/// A length beyond the address space is an invalid argument, but asking for less would succeed.
pub(super) fn too_long_if_invalid(error: PlatformError) -> PlatformError {
    if error.code().cast_unsigned() != ERROR_INVALID_PARAMETER {
        return error;
    }
    PlatformError::out_of_memory(error.call(), error.code(), "larger than the address space")
}

fn described(call: &'static str, code: WIN32_ERROR) -> PlatformError {
    let shortage = |reason| PlatformError::out_of_memory(call, code.cast_signed(), reason);
    let refusal = |reason| PlatformError::new(call, code.cast_signed(), reason);
    match code {
        ERROR_NOT_ENOUGH_MEMORY | ERROR_OUTOFMEMORY | ERROR_NO_SYSTEM_RESOURCES => {
            shortage("out of memory or address space")
        }
        ERROR_COMMITMENT_LIMIT => shortage("over the commit limit of the paging file or the job"),
        ERROR_DYNAMIC_CODE_BLOCKED => {
            refusal("this process may not make code (Arbitrary Code Guard)")
        }
        ERROR_ACCESS_DENIED => refusal("not permitted on this host"),
        ERROR_INVALID_ADDRESS => refusal("invalid address"),
        ERROR_INVALID_PARAMETER => refusal("invalid argument"),
        _ => refusal("refused by the system"),
    }
}
