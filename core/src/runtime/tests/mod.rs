//! The runtime on the fake platform.
