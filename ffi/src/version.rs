//! The version, for the preprocessor.

/// The major version of this header. It is also the number in the shared library's soname.
pub const JITPORT_VERSION_MAJOR: u32 = 0;
/// The minor version.
pub const JITPORT_VERSION_MINOR: u32 = 2;
/// The patch version.
pub const JITPORT_VERSION_PATCH: u32 = 0;
/// All three in one number, for `#if`: 1.2.3 is 10203.
pub const JITPORT_VERSION: u32 =
    JITPORT_VERSION_MAJOR * 10000 + JITPORT_VERSION_MINOR * 100 + JITPORT_VERSION_PATCH;
