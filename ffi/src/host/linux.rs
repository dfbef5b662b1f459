//! The host when there is `std`.

use core::cell::UnsafeCell;

pub(crate) use jitport::Os as Host;

use crate::error::jitport_error;

pub(crate) const HOST: Host = Host;

pub(crate) fn thread_error() -> *mut jitport_error {
    std::thread_local! {
        static ERROR: UnsafeCell<jitport_error> = const { UnsafeCell::new(jitport_error::NONE) };
    }
    ERROR.with(UnsafeCell::get)
}
