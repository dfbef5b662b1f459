//! The decimal digits of a `double` that is finite and not negative: its exact value, rounded to
//! nearest with ties to even, as in C.
//!
//! `core::fmt` rounds that way at any precision, so it makes the digits.

use core::fmt::{self, Write};

use super::integer::Digits;

pub(super) const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
/// Every `double` is a multiple of 2^-1074, so any later decimal place is 0.
const PLACES: usize = 1074;
/// The most digits before the point, the point, and the places.
const LONGEST: usize = 309 + 1 + PLACES;

/// The digits on either side of the point.
#[derive(Clone, Copy)]
pub(super) struct Number<'a> {
    pub(super) whole: &'a [u8],
    pub(super) fraction: &'a [u8],
    /// After the fraction.
    pub(super) zeros: usize,
}

impl<'a> Number<'a> {
    /// With the last `places` of `digits` after the point.
    pub(super) fn new(digits: &'a Digits, places: usize) -> Self {
        let digits = digits.at_least(places + 1);
        let (whole, fraction) = digits.split_at(digits.len() - places);
        Self { whole, fraction, zeros: 0 }
    }

    pub(super) fn padded_to(self, places: usize) -> Self {
        Self { zeros: places.saturating_sub(self.fraction.len()), ..self }
    }

    pub(super) fn trimmed(self) -> Self {
        let len = self.fraction.iter().rposition(|&digit| digit != b'0').map_or(0, |last| last + 1);
        Self { whole: self.whole, fraction: &self.fraction[..len], zeros: 0 }
    }
}

/// Calls `print` with `value` rounded to `places`.
pub(super) fn fixed<T>(value: f64, places: usize, print: impl FnOnce(Number) -> T) -> T {
    formatted(format_args!("{value:.*}", places.min(PLACES)), |number, _| {
        print(number.padded_to(places))
    })
}

/// Calls `print` with `value` as one digit and `places` more, and with its power of ten.
pub(super) fn scientific<T>(value: f64, places: usize, print: impl FnOnce(Number, i32) -> T) -> T {
    formatted(format_args!("{value:.*e}", places.min(PLACES)), |number, power| {
        print(number.padded_to(places), power)
    })
}

/// `value` as a mantissa with 52 bits after its point, and a power of two.
pub(super) fn binary(value: f64) -> (u64, i32) {
    let biased = (value.to_bits() >> FRACTION_BITS) as i32;
    let fraction = value.to_bits() & ((1 << FRACTION_BITS) - 1);
    let power = if value == 0.0 { 0 } else { biased.max(1) - (f64::MAX_EXP - 1) };
    (u64::from(biased > 0) << FRACTION_BITS | fraction, power)
}

/// Shifts `value` right, rounding to nearest with ties to even. `value` has at most 53 bits.
pub(super) fn shift_to_nearest_even(value: u64, shift: u32) -> u64 {
    if shift == 0 {
        return value;
    }
    let is_odd = (value >> shift) & 1;
    (value + (1 << (shift - 1)) - 1 + is_odd) >> shift
}

#[inline(never)]
fn formatted<T>(number: fmt::Arguments, print: impl FnOnce(Number, i32) -> T) -> T {
    let mut text = heapless::String::<LONGEST>::new();
    // This cannot fail: callers ask for at most `PLACES`.
    let _ = text.write_fmt(number);
    let (mantissa, power) = text.split_once('e').unwrap_or((&text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let number = Number { whole: whole.as_bytes(), fraction: fraction.as_bytes(), zeros: 0 };
    print(number, power.parse().unwrap_or(0))
}
