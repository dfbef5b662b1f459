//! What an image is asked when it gets its ports.

#![allow(unsafe_code, reason = "implements an image")]

use core::ffi::CStr;

use super::*;
use crate::platform::{Addr, Device, Image, PlatformError, Span};

/// An image that is its own client, as one on a board may be.
struct Inline(FakeImage);

// SAFETY: nothing is written.
unsafe impl Image for Inline {
    fn device(&self) -> &dyn Device {
        &self.0
    }

    fn find(&self, _name: &CStr) -> Result<Option<Span>, PlatformError> {
        Ok(Span::new(Addr::from_ptr(self), Layout::V2.client_len()))
    }

    unsafe fn write(&self, at: Addr, _bytes: &[u8]) -> Result<(), PlatformError> {
        assert_eq!(at, Addr::from_ptr(self));
        Ok(())
    }
}

#[test]
fn an_image_does_not_move_between_finding_its_client_and_writing_it() {
    let rig = Rig::new();
    let mailbox = Mailbox::plant(&rig.platform, Inline(rig.image(1, 1)), Limits::new(), |_| false);
    assert!(mailbox.unwrap().is_some());
}
