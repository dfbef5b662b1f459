//! `%f`, `%e`, `%g` and `%a`.

use super::PrintfError;
use super::directive::{Flags, Notation, Radix};
use super::field::{Output, Part, Style};
use super::integer::Digits;
use super::rounding::{self, FRACTION_BITS, Number};

const DEFAULT_PRECISION: usize = 6;
const FRACTION_NIBBLES: usize = FRACTION_BITS as usize / 4;

pub(super) fn print(
    output: &mut Output,
    style: Style,
    value: f64,
    notation: Notation,
) -> Result<(), PrintfError> {
    let sign = style.sign(value.is_sign_negative());
    if !value.is_finite() {
        let (lower, upper) = if value.is_nan() { (b"nan", b"NAN") } else { (b"inf", b"INF") };
        return output.field(style.without(Flags::ZEROS), [sign, style.cased(lower, upper)], &[]);
    }
    let (mut printer, value) = (Printer { output, style, sign }, value.abs());
    let precision = style.precision.unwrap_or(DEFAULT_PRECISION);
    match notation {
        Notation::Fixed => {
            rounding::fixed(value, precision, |number| printer.without_exponent(number))
        }
        Notation::Scientific => rounding::scientific(value, precision, |number, power| {
            printer.with_exponent(number, power)
        }),
        Notation::General => printer.general(value, precision.max(1) - 1),
        Notation::Hex => printer.hex(value),
    }
}

struct Printer<'a, 'output> {
    output: &'a mut Output<'output>,
    style: Style,
    sign: &'static [u8],
}

impl Printer<'_, '_> {
    fn without_exponent(&mut self, number: Number) -> Result<(), PrintfError> {
        self.print(b"", number, [b""; 3])
    }

    fn with_exponent(&mut self, number: Number, power: i32) -> Result<(), PrintfError> {
        let (sign, digits) = signed(power);
        self.print(b"", number, [self.style.cased(b"e", b"E"), sign, digits.at_least(2)])
    }

    /// `%g`, with `places + 1` significant digits.
    fn general(&mut self, value: f64, places: usize) -> Result<(), PrintfError> {
        rounding::scientific(value, places, |number, power| {
            if power < -4 || usize::try_from(power).is_ok_and(|power| power > places) {
                return self.with_exponent(self.trim_zeros(number), power);
            }
            let places = places.saturating_add_signed(-power as isize);
            rounding::fixed(value, places, |number| self.without_exponent(self.trim_zeros(number)))
        })
    }

    fn trim_zeros<'n>(&self, number: Number<'n>) -> Number<'n> {
        if self.style.has(Flags::ALTERNATE) { number } else { number.trimmed() }
    }

    /// As in glibc, a subnormal begins with `0.`, and rounding up may give a leading `2`.
    fn hex(&mut self, value: f64) -> Result<(), PrintfError> {
        let (mantissa, power) = rounding::binary(value);
        let places = self.style.precision.unwrap_or(FRACTION_NIBBLES).min(FRACTION_NIBBLES);
        let dropped = 4 * (FRACTION_NIBBLES - places) as u32;
        let mantissa = rounding::shift_to_nearest_even(mantissa, dropped);
        let digits = Digits::new(mantissa, Radix::Hex, self.style.has(Flags::UPPER));
        let number = Number::new(&digits, places);
        let number = self.style.precision.map_or(number.trimmed(), |all| number.padded_to(all));

        let (sign, digits) = signed(power);
        let suffix = [self.style.cased(b"p", b"P"), sign, digits.at_least(1)];
        self.print(self.style.cased(b"0x", b"0X"), number, suffix)
    }

    fn print(
        &mut self,
        base: &[u8],
        number: Number,
        suffix: [&[u8]; 3],
    ) -> Result<(), PrintfError> {
        let has_places = !number.fraction.is_empty() || number.zeros > 0;
        let has_point = has_places || self.style.has(Flags::ALTERNATE);
        let body = [
            Part::Text(number.whole),
            Part::Text(if has_point { b"." } else { b"" }),
            Part::Text(number.fraction),
            Part::Zeros(number.zeros),
            Part::Text(suffix[0]),
            Part::Text(suffix[1]),
            Part::Text(suffix[2]),
        ];
        self.output.field(self.style, [self.sign, base], &body)
    }
}

fn signed(power: i32) -> (&'static [u8], Digits) {
    let digits = Digits::new(power.unsigned_abs().into(), Radix::Decimal, false);
    (if power < 0 { b"-" } else { b"+" }, digits)
}
