//! The opcodes of LLVM's C library, the same from LLVM 20 on.

const LIBC: u32 = (b'c' as u32) << 24;

pub(super) const NOOP: u32 = LIBC;
pub(super) const EXIT: u32 = LIBC + 1;
pub(super) const WRITE_TO_STDOUT: u32 = LIBC + 2;
pub(super) const WRITE_TO_STDERR: u32 = LIBC + 3;
pub(super) const WRITE_TO_STREAM: u32 = LIBC + 4;
pub(super) const WRITE_LINE_TO_STDOUT: u32 = LIBC + 5;
pub(super) const FREAD: u32 = LIBC + 6;
pub(super) const FGETS: u32 = LIBC + 7;
pub(super) const FOPEN: u32 = LIBC + 8;
pub(super) const FCLOSE: u32 = LIBC + 9;
pub(super) const MALLOC: u32 = LIBC + 10;
pub(super) const FREE: u32 = LIBC + 11;
pub(super) const HOST_CALL: u32 = LIBC + 12;
pub(super) const ABORT: u32 = LIBC + 13;
pub(super) const FEOF: u32 = LIBC + 14;
pub(super) const FERROR: u32 = LIBC + 15;
pub(super) const CLEARERR: u32 = LIBC + 16;
pub(super) const FSEEK: u32 = LIBC + 17;
pub(super) const FTELL: u32 = LIBC + 18;
pub(super) const FFLUSH: u32 = LIBC + 19;
pub(super) const UNGETC: u32 = LIBC + 20;
pub(super) const PRINTF_TO_STDOUT: u32 = LIBC + 21;
pub(super) const PRINTF_TO_STDERR: u32 = LIBC + 22;
pub(super) const PRINTF_TO_STREAM: u32 = LIBC + 23;
pub(super) const PACKED_PRINTF_TO_STDOUT: u32 = LIBC + 24;
pub(super) const PACKED_PRINTF_TO_STDERR: u32 = LIBC + 25;
pub(super) const PACKED_PRINTF_TO_STREAM: u32 = LIBC + 26;
pub(super) const REMOVE: u32 = LIBC + 27;
pub(super) const RENAME: u32 = LIBC + 28;
pub(super) const SYSTEM: u32 = LIBC + 29;

pub(super) const TEST_INCREMENT: u32 = LIBC + 0x8000;
pub(super) const TEST_INTERFACE: u32 = LIBC + 0x8001;
pub(super) const TEST_STREAM: u32 = LIBC + 0x8002;

/// OpenMP's twin of [`HOST_CALL`].
pub(super) const OFFLOAD_HOST_CALL: u32 = (b'o' as u32) << 24;
