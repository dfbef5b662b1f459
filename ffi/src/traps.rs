//! Faults in compiled code, as errors.
