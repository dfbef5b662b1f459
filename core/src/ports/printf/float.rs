//! `%f`, `%e`, `%g` and `%a`. Decimal digits come from `core::fmt`, which rounds the exact value
//! to nearest, ties to even, as C does.

use core::fmt::{self, Write};

use super::PrintfError;
use super::directive::{Flags, Notation, Radix};
use super::field::{Output, Part, Style};
use super::integer::Digits;

const DEFAULT_PRECISION: usize = 6;
/// Every `double` is a multiple of 2^-1074, so any later decimal place is 0.
const PLACES: usize = 1074;
/// The most digits before the point, the point, and the places.
const LONGEST: usize = 309 + 1 + PLACES;
const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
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
    let mut printer = Printer { output, style, sign };
    let precision = style.precision.unwrap_or(DEFAULT_PRECISION);
    match notation {
        Notation::Fixed => printer.fixed(value.abs(), precision),
        Notation::Scientific => printer.scientific(value.abs(), precision),
        Notation::General => printer.general(value.abs(), precision.max(1)),
        Notation::Hex => printer.hex(value.abs()),
    }
}

/// What `core::fmt` makes of a finite number that is not negative.
struct Rounded(heapless::String<LONGEST>);

impl Rounded {
    fn new() -> Self {
        Self(heapless::String::new())
    }

    /// Prints `number` here, and gives it back in parts with its exponent.
    fn split(&mut self, number: fmt::Arguments) -> (Number<'_>, i32) {
        // This cannot fail: callers ask for at most `PLACES`.
        let _ = self.0.write_fmt(number);
        let (mantissa, exponent) = self.0.split_once('e').unwrap_or((&self.0, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        (Number::new(whole.as_bytes(), fraction.as_bytes()), exponent.parse().unwrap_or(0))
    }
}

/// The digits on either side of the point.
#[derive(Clone, Copy)]
struct Number<'a> {
    whole: &'a [u8],
    fraction: &'a [u8],
    /// After the fraction.
    zeros: usize,
}

impl<'a> Number<'a> {
    fn new(whole: &'a [u8], fraction: &'a [u8]) -> Self {
        Self { whole, fraction, zeros: 0 }
    }

    fn padded_to(self, places: usize) -> Self {
        Self { zeros: places.saturating_sub(self.fraction.len()), ..self }
    }

    fn trimmed(self) -> Self {
        let len = self.fraction.iter().rposition(|&digit| digit != b'0').map_or(0, |last| last + 1);
        Self::new(self.whole, &self.fraction[..len])
    }
}

struct Printer<'a, 'output> {
    output: &'a mut Output<'output>,
    style: Style,
    sign: &'static [u8],
}

impl Printer<'_, '_> {
    fn fixed(&mut self, value: f64, places: usize) -> Result<(), PrintfError> {
        let mut rounded = Rounded::new();
        let (number, _) = rounded.split(format_args!("{value:.*}", places.min(PLACES)));
        self.decimal(number.padded_to(places), None)
    }

    fn scientific(&mut self, value: f64, places: usize) -> Result<(), PrintfError> {
        let mut rounded = Rounded::new();
        let (number, exponent) = rounded.split(format_args!("{value:.*e}", places.min(PLACES)));
        self.decimal(number.padded_to(places), Some(exponent))
    }

    fn general(&mut self, value: f64, significant: usize) -> Result<(), PrintfError> {
        let mut rounded = Rounded::new();
        let mut places = significant - 1;
        let (mut number, exponent) = rounded.split(format_args!("{value:.*e}", places.min(PLACES)));
        let is_fixed = exponent >= -4 && usize::try_from(exponent).unwrap_or(0) < significant;
        if is_fixed {
            places = places.saturating_add_signed(-exponent as isize);
            rounded.0.clear();
            (number, _) = rounded.split(format_args!("{value:.*}", places.min(PLACES)));
        }
        let keeps_zeros = self.style.has(Flags::ALTERNATE);
        let number = if keeps_zeros { number.padded_to(places) } else { number.trimmed() };
        self.decimal(number, (!is_fixed).then_some(exponent))
    }

    fn decimal(&mut self, number: Number, exponent: Option<i32>) -> Result<(), PrintfError> {
        let Some(exponent) = exponent else {
            return self.print(b"", number, [b""; 3]);
        };
        let (sign, digits) = self.exponent(exponent);
        self.print(b"", number, [self.style.cased(b"e", b"E"), sign, digits.at_least(2)])
    }

    /// As in glibc, a subnormal begins with `0.`, and rounding up may give a leading `2`.
    fn hex(&mut self, value: f64) -> Result<(), PrintfError> {
        let biased = (value.to_bits() >> FRACTION_BITS) as i32;
        let exponent = if value == 0.0 { 0 } else { biased.max(1) - (f64::MAX_EXP - 1) };
        let fraction = value.to_bits() & ((1 << FRACTION_BITS) - 1);
        let mantissa = u64::from(biased > 0) << FRACTION_BITS | fraction;

        let places = self.style.precision.unwrap_or(FRACTION_NIBBLES).min(FRACTION_NIBBLES);
        let mantissa = shift_to_nearest_even(mantissa, 4 * (FRACTION_NIBBLES - places) as u32);
        let mantissa = Digits::new(mantissa, Radix::Hex, self.style);
        let (whole, fraction) = mantissa.at_least(1 + places).split_at(1);
        let number = Number::new(whole, fraction);
        let number = self.style.precision.map_or(number.trimmed(), |all| number.padded_to(all));

        let (sign, digits) = self.exponent(exponent);
        let suffix = [self.style.cased(b"p", b"P"), sign, digits.at_least(1)];
        self.print(self.style.cased(b"0x", b"0X"), number, suffix)
    }

    fn exponent(&self, exponent: i32) -> (&'static [u8], Digits) {
        let digits = Digits::new(exponent.unsigned_abs().into(), Radix::Decimal, self.style);
        (if exponent < 0 { b"-" } else { b"+" }, digits)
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

fn shift_to_nearest_even(value: u64, shift: u32) -> u64 {
    if shift == 0 {
        return value;
    }
    let is_odd = (value >> shift) & 1;
    (value + (1 << (shift - 1)) - 1 + is_odd) >> shift
}
