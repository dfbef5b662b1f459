//! Traps in this process, as errors.
