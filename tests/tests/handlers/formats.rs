//! Calls of `printf`, drawn from a seed, and what the C library prints for them.

#![allow(unsafe_code, reason = "the C library is the peer")]

use std::ffi::{CStr, CString, c_int};

use fastrand::Rng;
use jitport_core::internal::mailbox::printf::Packing;

/// An argument, after C's promotions.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    Int(i32),
    Long(u64),
    Double(f64),
    String(Option<CString>),
    /// With its NUL.
    Wide(Vec<[u8; 4]>),
}

impl Value {
    pub(crate) fn string(text: impl Into<Vec<u8>>) -> Self {
        Self::String(Some(CString::new(text).unwrap()))
    }

    pub(crate) fn wide(text: &str) -> Self {
        Self::Wide(text.chars().chain(['\0']).map(|it| u32::from(it).to_le_bytes()).collect())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Call {
    pub(crate) format: String,
    pub(crate) values: Vec<Value>,
}

impl Call {
    pub(crate) fn new(format: &str, values: impl Into<Vec<Value>>) -> Self {
        Self { format: format.into(), values: values.into() }
    }

    /// The arguments as a device lays them out. The high half of a string's address is 1 more than
    /// its index.
    pub(crate) fn block(&self, packing: Packing) -> Vec<u8> {
        let mut block = Vec::new();
        for (index, value) in self.values.iter().enumerate() {
            let bytes = match value {
                Value::Int(value) => value.to_le_bytes().to_vec(),
                Value::Long(value) => value.to_le_bytes().to_vec(),
                Value::Double(value) => value.to_le_bytes().to_vec(),
                Value::String(None) => vec![0; 8],
                Value::String(Some(_)) | Value::Wide(_) => {
                    ((index as u64 + 1) << 32).to_le_bytes().to_vec()
                }
            };
            if packing == Packing::Aligned {
                block.resize(block.len().next_multiple_of(bytes.len()), 0xaa);
            }
            block.extend(bytes);
        }
        block
    }

    /// What lies at `address`, to the end of its string.
    pub(crate) fn bytes_at(&self, address: u64) -> &[u8] {
        let bytes = match &self.values[(address >> 32) as usize - 1] {
            Value::String(Some(string)) => string.as_bytes_with_nul(),
            Value::Wide(units) => units.as_flattened(),
            other => panic!("the host took {other:?} for a string"),
        };
        &bytes[address as u32 as usize..]
    }

    /// What a device sends when it is asked for `address`.
    pub(crate) fn string_at(&self, address: u64) -> &[u8] {
        let string = CStr::from_bytes_until_nul(self.bytes_at(address));
        string.expect("the host asks for nothing beyond a string").to_bytes_with_nul()
    }

    /// A call with up to `most` conversions, and its text. One in four numbers its arguments.
    pub(crate) fn draw(rng: &mut Rng, most: usize) -> (Self, Vec<u8>) {
        let (mut pieces, mut text) = (Vec::new(), Vec::new());
        for _ in 0..rng.usize(1..=most) {
            let piece = Self::draw_conversion(rng);
            let printed = piece.as_libc_prints_it();
            // glibc drops the zeros that `#` keeps if rounding makes a `%g` scientific: `%#g` of
            // 999999.5 is `1.e+06`. The engine's own tests hold it to C's `1.00000e+06`.
            let has_lost_zeros = printed.windows(4).any(|it| it.eq_ignore_ascii_case(b"1.e+"));
            if has_lost_zeros && piece.format.ends_with(['g', 'G']) {
                continue;
            }
            text.extend(printed);
            pieces.push(piece);
        }
        let values: Vec<_> = pieces.iter().flat_map(|piece| piece.values.clone()).collect();
        let formats = pieces.iter().map(|piece| &*piece.format);
        let call = match rng.u8(..4) {
            0 => Self::numbered(rng, formats, &values),
            _ => Self { format: formats.collect(), values },
        };
        (call, text)
    }

    /// The call that prints the same as `pieces`, of one conversion each, from shuffled arguments.
    fn numbered<'a>(
        rng: &mut Rng,
        pieces: impl Iterator<Item = &'a str>,
        values: &[Value],
    ) -> Self {
        let mut order = Vec::from_iter(0..values.len());
        rng.shuffle(&mut order);
        let mut numbers =
            (0..values.len()).map(|index| order.iter().position(|&it| it == index).unwrap() + 1);
        let mut format = String::new();
        for piece in pieces {
            let (text, directive) = piece.rsplit_once('%').unwrap();
            let mut number = || format!("{}$", numbers.next().unwrap());
            let part = |part: &str| {
                if part.ends_with('*') { part.to_owned() + &number() } else { part.into() }
            };
            let directive: String = directive.split_inclusive('*').map(part).collect();
            format += &format!("{text}%{}{directive}", number());
        }
        Self { format, values: order.iter().map(|&index| values[index].clone()).collect() }
    }

    fn draw_conversion(rng: &mut Rng) -> Self {
        let mut call = Self::new(pick(rng, &["%", "%", "x=%", "100%% é\n%", "5%"]), []);
        for _ in 0..rng.usize(..4) {
            call.format += pick(rng, &["-", "+", " ", "#", "0", "0", "'"]);
        }
        call.draw_amount(rng, "");
        call.draw_amount(rng, ".");
        let (length, letters, value) = match rng.u8(..12) {
            0..2 => (pick(rng, &["", "h", "hh"]), "diouxXbB", Value::Int(integer(rng) as i32)),
            2..4 => {
                let length = pick(rng, &["l", "ll", "j", "z", "t", "q", "L"]);
                (length, "diouxXbB", Value::Long(integer(rng)))
            }
            4..8 => (pick(rng, &["", "l", "L"]), "fFeEgGaA", Value::Double(double(rng))),
            8 => ("", "c", Value::Int(rng.i32(..))),
            9 => ("", "p", Value::Long(integer(rng))),
            _ if rng.u8(..6) == 0 => ("", "s", Value::String(None)),
            // In its C locale, the peer takes only ASCII.
            _ if rng.u8(..6) == 0 => ("l", "s", Value::wide(&"wide"[rng.usize(..=4)..])),
            _ => {
                let len = pick(rng, &[0, 1, 7, 55, 56, 119, 120, 300]);
                ("", "s", Value::string((0..len).map(|_| rng.u8(1..)).collect::<Vec<_>>()))
            }
        };
        call.format += length;
        call.format.push(pick(rng, letters.as_bytes()).into());
        call.values.push(value);
        call
    }

    fn draw_amount(&mut self, rng: &mut Rng, prefix: &str) {
        self.format += &match rng.u8(..32) {
            0..12 => String::new(),
            12 => prefix.to_owned(),
            13 => format!("{prefix}{}", pick(rng, &[64, 65, 308, 767, 1074, 1075, 1500])),
            14..20 => {
                self.values.push(Value::Int(rng.i32(-20..30)));
                format!("{prefix}*")
            }
            _ => format!("{prefix}{}", rng.u8(..20)),
        };
    }

    /// For a call with one conversion.
    fn as_libc_prints_it(&self) -> Vec<u8> {
        let (value, stars) = self.values.split_last().unwrap();
        let stars: Vec<c_int> = (stars.iter())
            .map(|star| if let Value::Int(star) = star { *star } else { unreachable!() })
            .collect();
        // A device's `long double` is a `double`.
        let is_double = matches!(value, Value::Double(_));
        let format = if is_double { self.format.replace('L', "") } else { self.format.clone() };
        let format = CString::new(format).unwrap();
        let mut text = vec![0u8; 4096];
        let (buffer, len, format) = (text.as_mut_ptr().cast(), text.len(), format.as_ptr());
        macro_rules! snprintf {
            ($value:expr) => {
                match stars[..] {
                    [] => libc::snprintf(buffer, len, format, $value),
                    [star] => libc::snprintf(buffer, len, format, star, $value),
                    _ => libc::snprintf(buffer, len, format, stars[0], stars[1], $value),
                }
            };
        }
        // SAFETY: the values were drawn to fit the format, and the buffer is `len` bytes long.
        let printed = unsafe {
            match value {
                Value::Int(value) => snprintf!(*value),
                Value::Long(value) => snprintf!(*value),
                Value::Double(value) => snprintf!(*value),
                Value::String(value) => {
                    snprintf!(value.as_ref().map_or(std::ptr::null(), |value| value.as_ptr()))
                }
                Value::Wide(units) => {
                    let units = Vec::from_iter(units.iter().copied().map(u32::from_le_bytes));
                    snprintf!(units.as_ptr())
                }
            }
        };
        assert!((0..len as c_int).contains(&printed), "{self:?}");
        text.truncate(printed as usize);
        text
    }
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn integer(rng: &mut Rng) -> u64 {
    match rng.u8(..5) {
        0 => 0,
        1 => (1u64 << pick(rng, &[0, 7, 8, 15, 16, 31, 32, 63])).wrapping_sub(rng.u64(..3)),
        _ => (rng.i64(..) >> rng.u32(..64)) as u64,
    }
}

fn double(rng: &mut Rng) -> f64 {
    let magnitude = match rng.u8(..8) {
        0 => pick(rng, &[0.0, f64::INFINITY, f64::NAN, f64::MAX, f64::MIN_POSITIVE, 5e-324]),
        1 => f64::from_bits(rng.u64(..)),
        2 => f64::from_bits(rng.u64(..) >> rng.u32(12..64)),
        // Ties, in decimal and in hexadecimal.
        3 | 4 => f64::from(rng.u16(..) >> rng.u32(..16)) / f64::from(1 << rng.u32(..12)),
        // Rounding these up adds a digit, which may change the notation of `%g`.
        5 => (1.0 - 0.5 * 0.1f64.powi(rng.i32(..).rem_euclid(17))) * 10f64.powi(rng.i32(-6..20)),
        _ => rng.f64() * 10f64.powi(rng.i32(-8..22)),
    };
    if rng.bool() { magnitude } else { -magnitude }
}
