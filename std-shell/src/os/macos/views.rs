//! No second view and no write switch, which leaves a heap with `Strategy::FlippedPages`.

use std::convert::Infallible;

use jitport_core::platform::{SecondView, WriteSwitch};

use crate::Os;

// SAFETY: the defaults refuse.
unsafe impl SecondView for Os {
    type File = Infallible;
}

// SAFETY: the defaults refuse.
unsafe impl WriteSwitch for Os {}
