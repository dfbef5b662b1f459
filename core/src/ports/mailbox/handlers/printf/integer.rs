//! `%d`, `%u`, `%o`, `%x`, `%b` and `%p`.

use super::PrintfError;
use super::directive::{Flags, Radix};
use super::field::{Output, Part, Style};

/// The digits of a number. Zero has none.
pub(super) struct Digits {
    buffer: [u8; 64],
    start: usize,
}

impl Digits {
    /// Inlined so that the division is by a constant.
    #[inline(always)]
    pub(super) fn new(mut value: u64, radix: Radix, is_upper: bool) -> Self {
        let alphabet = if is_upper { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
        let mut digits = Self { buffer: [b'0'; 64], start: 64 };
        while value > 0 {
            digits.start -= 1;
            digits.buffer[digits.start] = alphabet[(value % radix as u64) as usize];
            value /= radix as u64;
        }
        digits
    }

    /// With leading zeros up to `len` digits, which is at most 64.
    pub(super) fn at_least(&self, len: usize) -> &[u8] {
        &self.buffer[self.start.min(64 - len)..]
    }
}

/// Prints the low `bits` of `value`, which hold a signed number.
pub(super) fn signed(
    output: &mut Output,
    style: Style,
    value: u64,
    bits: u32,
) -> Result<(), PrintfError> {
    let value = (value << (64 - bits)) as i64 >> (64 - bits);
    number(output, style, style.sign(value < 0), value.unsigned_abs(), Radix::Decimal)
}

/// Prints the low `bits` of `value`.
pub(super) fn unsigned(
    output: &mut Output,
    style: Style,
    value: u64,
    bits: u32,
    radix: Radix,
) -> Result<(), PrintfError> {
    number(output, style, b"", value & (u64::MAX >> (64 - bits)), radix)
}

/// C leaves the look of a pointer open. This is glibc's.
pub(super) fn pointer(output: &mut Output, style: Style, value: u64) -> Result<(), PrintfError> {
    if value == 0 {
        return output.word(style, b"(nil)");
    }
    let style = Style { flags: style.flags | Flags::ALTERNATE, ..style };
    number(output, style, style.sign(false), value, Radix::Hex)
}

fn number(
    output: &mut Output,
    style: Style,
    sign: &[u8],
    magnitude: u64,
    radix: Radix,
) -> Result<(), PrintfError> {
    let digits = match radix {
        Radix::Decimal => Digits::new(magnitude, Radix::Decimal, false),
        Radix::Hex => Digits::new(magnitude, Radix::Hex, style.has(Flags::UPPER)),
        _ => Digits::new(magnitude, radix, false),
    };
    let digits = digits.at_least(0);
    let mut zeros = style.precision.unwrap_or(1).saturating_sub(digits.len());
    let mut base: &[u8] = b"";
    if style.has(Flags::ALTERNATE) {
        match radix {
            Radix::Octal => zeros = zeros.max(1),
            Radix::Hex if magnitude != 0 => base = style.cased(b"0x", b"0X"),
            Radix::Binary if magnitude != 0 => base = style.cased(b"0b", b"0B"),
            _ => {}
        }
    }
    let style = if style.precision.is_some() { style.without(Flags::ZEROS) } else { style };
    output.field(style, [sign, base], &[Part::Zeros(zeros), Part::Text(digits)])
}
