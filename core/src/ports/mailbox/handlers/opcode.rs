//! The opcodes of LLVM's C library, which are the same from LLVM 20 on.
//!
//! Each is described by the server's steps for one lane. R receives a packet and S sends one, with
//! the values in its first words. Rn receives a byte string and Sn sends one.

const LIBC: u32 = (b'c' as u32) << 24;

/// R.
pub const NOOP: u32 = LIBC;
/// R, S, R status.
pub const EXIT: u32 = LIBC + 1;
/// Rn data, S count.
pub const WRITE_TO_STDOUT: u32 = LIBC + 2;
/// Rn data, S count.
pub const WRITE_TO_STDERR: u32 = LIBC + 3;
/// R stream, Rn data, S count.
pub const WRITE_TO_STREAM: u32 = LIBC + 4;
/// Rn data, S count. The host adds a newline, and counts it.
pub const WRITE_LINE_TO_STDOUT: u32 = LIBC + 5;
/// R length and stream, Sn data, S count.
pub const FREAD: u32 = LIBC + 6;
/// R capacity and stream, Sn the line with its NUL, or nothing at the end.
pub const FGETS: u32 = LIBC + 7;
/// Rn path, R the mode as text, S stream or 0.
pub const FOPEN: u32 = LIBC + 8;
/// R stream, S result.
pub const FCLOSE: u32 = LIBC + 9;
/// R length, S an address aligned to 2 MiB, or 0.
pub const MALLOC: u32 = LIBC + 10;
/// R address.
pub const FREE: u32 = LIBC + 11;
/// Rn argument, R function, S result.
pub const HOST_CALL: u32 = LIBC + 12;
/// R, S, R.
pub const ABORT: u32 = LIBC + 13;
/// R stream, S result.
pub const FEOF: u32 = LIBC + 14;
/// R stream, S result.
pub const FERROR: u32 = LIBC + 15;
/// R stream, S.
pub const CLEARERR: u32 = LIBC + 16;
/// R stream, offset and whence, S result.
pub const FSEEK: u32 = LIBC + 17;
/// R stream, S position.
pub const FTELL: u32 = LIBC + 18;
/// R stream or 0 for all, S result.
pub const FFLUSH: u32 = LIBC + 19;
/// R character and stream, S result.
pub const UNGETC: u32 = LIBC + 20;
/// Rn format, S the argument block's length, Rn that block. Then, while any lane has a string left
/// to fetch, S 0 and its address, and Rn the string. Last, S result and 0.
pub const PRINTF_TO_STDOUT: u32 = LIBC + 21;
/// As [`PRINTF_TO_STDOUT`].
pub const PRINTF_TO_STDERR: u32 = LIBC + 22;
/// R stream, and then as [`PRINTF_TO_STDOUT`].
pub const PRINTF_TO_STREAM: u32 = LIBC + 23;
/// As [`PRINTF_TO_STDOUT`], with no gaps between the arguments.
pub const PACKED_PRINTF_TO_STDOUT: u32 = LIBC + 24;
/// As [`PRINTF_TO_STDERR`], with no gaps between the arguments.
pub const PACKED_PRINTF_TO_STDERR: u32 = LIBC + 25;
/// As [`PRINTF_TO_STREAM`], with no gaps between the arguments.
pub const PACKED_PRINTF_TO_STREAM: u32 = LIBC + 26;
/// Rn path, S result.
pub const REMOVE: u32 = LIBC + 27;
/// Rn old path, Rn new path, S result.
pub const RENAME: u32 = LIBC + 28;
/// Rn command, S result.
pub const SYSTEM: u32 = LIBC + 29;

/// R a number, S that number plus one.
pub const TEST_INCREMENT: u32 = LIBC + 0x8000;
/// R a flag, then R S R S R R S S, then R if the flag was set and S if not.
pub const TEST_INTERFACE: u32 = LIBC + 0x8001;
/// Rn data, Sn the same data.
pub const TEST_STREAM: u32 = LIBC + 0x8002;

/// OpenMP's opcode for the same exchange as [`HOST_CALL`].
pub const OFFLOAD_HOST_CALL: u32 = (b'o' as u32) << 24;
