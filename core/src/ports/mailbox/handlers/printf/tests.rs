//! What the C library cannot vouch for. `tests/tests/handlers` compares the rest with it.

use std::string::String;
use std::vec::Vec;

use super::*;

fn block(items: &[&[u8]]) -> Vec<u8> {
    items.concat()
}

fn print(format: &str, block: &[u8], strings: &[&str]) -> Result<String, PrintfError> {
    let mut text = Vec::new();
    let strings = strings.iter().map(|string| string.as_bytes());
    let format = Format::new(format.as_bytes(), Packing::Packed);
    let len = format.print(block, strings, 100, |part| text.extend_from_slice(part))?;
    assert_eq!(len, text.len());
    Ok(String::from_utf8(text).unwrap())
}

#[test]
fn blocks_are_as_long_as_a_gpu_lays_them_out() {
    for (format, packed, aligned) in [
        ("no conversion %%", 0, 0),
        ("%d %s %s", 20, 24),
        ("%s %d", 12, 12),
        ("%hhd %hu %c %lc", 16, 16),
        ("%c %Lf %c %n", 24, 32),
        ("%*.*f", 16, 16),
        ("%*lu %.*p", 24, 32),
        ("%ld %lld %jd %zd %td %qd %Ld", 56, 56),
        ("%w8d %w16d %w32d %w64d", 20, 24),
        ("%y %0$d %", 0, 0),
        ("%3$s %2$s %1$d %2$p %%", 20, 24),
        ("$%d", 4, 4),
        ("%d\0%d", 4, 4),
    ] {
        let len = |packing| Format::new(format.as_bytes(), packing).block_len();
        assert_eq!((len(Packing::Packed), len(Packing::Aligned)), (packed, aligned), "{format}");
    }
}

#[test]
fn only_strings_that_are_not_null_are_fetched() {
    let block = [1u64, 0, 3, 4, 5].map(u64::to_le_bytes).concat();
    let format = Format::new(b"%s %s %p %n %s %s", Packing::Aligned);
    assert!(format.strings(&block).map(DeviceString::address).eq([1, 5]));
}

#[test]
fn percent_n_consumes_its_pointer_and_writes_nothing() {
    let mut count = 77i32;
    let address = (&raw mut count).expose_provenance() as u64;
    let block = block(&[&address.to_le_bytes(), &5u32.to_le_bytes()]);
    assert_eq!(print("ab%9n%d", &block, &[]).unwrap(), "ab5");
    assert_eq!(count, 77);
}

#[test]
fn what_is_not_a_conversion_is_printed_as_written() {
    for format in ["%", "100%", "%-08.3ly", "%m", "%0$d", "%1$y", "%w7d", "%é"] {
        assert_eq!(print(format, &[], &[]).unwrap(), format);
    }
}

#[test]
fn the_alternate_form_keeps_its_zeros_when_rounding_changes_the_notation() {
    let block = [999_999.5, 99.99].map(f64::to_le_bytes).concat();
    assert_eq!(print("%#g %#.2G", &block, &[]).unwrap(), "1.00000e+06 1.0E+02");
}

#[test]
fn exact_widths_cut_their_values() {
    let ones = [0xff; 20];
    let text = print("%w8u %w16x %w32d %w64x", &ones, &[]).unwrap();
    assert_eq!(text, "255 ffff -1 ffffffffffffffff");
}

#[test]
fn wide_characters_are_utf_8() {
    assert_eq!(print("%4lc", &0x20acu32.to_le_bytes(), &[]).unwrap(), " €");
    assert_eq!(
        print("%lc", &0xd800u32.to_le_bytes(), &[]),
        Err(PrintfError::NotACharacter(0xd800))
    );
}

#[test]
fn numbered_arguments_may_be_used_twice_and_as_stars() {
    let block = [7u32, 4, 2].map(u32::to_le_bytes).concat();
    assert_eq!(print("%1$*2$.*3$d|%1$-*2$x|%3$d%%", &block, &[]).unwrap(), "  07|7   |2%");
}

#[test]
fn a_format_that_does_not_tell_where_its_numbered_arguments_lie_is_an_error() {
    let up_to = |last: usize| String::from_iter((1..=last).map(|it| std::format!("%{it}$n")));
    assert_eq!(print(&up_to(128), &[0; 1024], &[]).unwrap(), "");
    for format in
        ["%1$d %d", "%1$*d", "%*1$d", "%2$d", "%1$d %1$ld", "%99999999999999999999$d", &up_to(129)]
    {
        assert_eq!(print(format, &[0; 2000], &[]), Err(PrintfError::Numbering), "{format}");
        assert_eq!(Format::new(format.as_bytes(), Packing::Aligned).block_len(), 0);
    }
}

#[test]
fn a_short_block_or_a_missing_string_is_an_error() {
    for (format, block) in [("%d", &[1; 3][..]), ("%*d", &[1; 4]), ("%s", &[1]), ("%s", &[1; 8])] {
        assert_eq!(print(format, block, &[]), Err(PrintfError::TooFewArguments), "{format}");
    }
}

#[test]
fn text_may_reach_the_limit_and_not_pass_it() {
    let one = 1f64.to_le_bytes();
    assert_eq!(print("%.98f", &one, &[]).unwrap().len(), 100);
    let endless = "99999999999999999999999";
    for format in ["%.99f", "%101e", "%100a.", "%#.100g", "%.101ld"] {
        for format in [format, &format.replace("99", endless).replace("10", endless)] {
            assert_eq!(print(format, &one, &[]), Err(PrintfError::TooLong { limit: 100 }));
        }
    }
    let widest = block(&[&i32::MIN.to_le_bytes(), &[0; 4]]);
    let format = Format::new(b"%*d", Packing::Packed);
    let outcome = format.print(&widest, [], usize::MAX, |_| panic!("nothing fits"));
    assert_eq!(outcome, Err(PrintfError::TooLong { limit: i32::MAX as usize }));
}
