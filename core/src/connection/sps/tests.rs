use std::vec::Vec;

use proptest::prelude::*;

use super::*;
use crate::platform::fake::Fake;
use crate::platform::{Addr, Span};
use crate::testing::seeded;

fn bytes_of(value: impl Encode) -> Vec<u8> {
    encode(&Fake::with_page_size(4096), &value).unwrap().to_vec()
}

#[test]
fn an_exact_decode_refuses_bytes_that_are_left_over() {
    assert_eq!(super::decode_exact(&[1, 0]), Ok(1u16));
    assert_eq!(super::decode(&[1, 0]), Ok(1u8));
    assert!(super::decode_exact::<u8>(&[1, 0]).is_err());
}

#[test]
fn each_type_has_llvms_bytes() {
    assert_eq!(bytes_of((true, -2i16, 3u32, ())), b"\x01\xfe\xff\x03\0\0\0");
    assert_eq!(bytes_of(Span::new(Addr::new(1), 2)), b"\x01\x01\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0");
    assert_eq!(bytes_of([1u16, 2]), b"\x02\0\0\0\0\0\0\0\x01\0\x02\0");
    assert_eq!(bytes_of(Status::<&str>(Ok(()))), b"\0");
    assert_eq!(bytes_of(Status(Err(42))), b"\x01\x02\0\0\0\0\0\0\x0042");
    assert_eq!(bytes_of(Expected::<_, &str>(Ok(7u8))), b"\x01\x07");
    assert_eq!(bytes_of(Expected::<u8, _>(Err("no"))), b"\0\x02\0\0\0\0\0\0\0no");
}

#[test]
fn impossible_values_are_refused() {
    assert_eq!(decode::<Seq<()>>(&[0xff; 8]).unwrap_err(), DecodeError::Truncated);
    assert_eq!(decode::<&[u8]>(&[0xff; 9]), Err(DecodeError::Truncated));
    assert!(matches!(decode::<bool>(&[2]), Err(DecodeError::Invalid(_))));
    assert!(matches!(decode::<Span>(&bytes_of((2u64, 1u64))), Err(DecodeError::Invalid(_))));
    assert!(matches!(decode::<&str>(&bytes_of([0xffu8])), Err(DecodeError::Invalid(_))));
}

#[test]
fn a_value_that_does_not_fit_leaves_the_bytes_as_they_were() {
    let platform = Fake::with_page_size(4096);
    let mut bytes = encode(&platform, &1u8).unwrap();
    platform.refuse_everything(5);
    assert_eq!(append(&mut bytes, &[0u8; 100]).unwrap_err().code(), 5);
    assert_eq!(*bytes, [1]);
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn values_come_back_whole_and_every_prefix_is_refused(
        rows in prop::collection::vec((any::<Option<i64>>(), ".{0,4}"), 0..4),
    ) {
        let rows: Vec<_> = rows.iter().map(|(number, text)| (*number, text.as_str())).collect();
        let bytes = bytes_of(SeqOf(rows.iter()));
        let read = |bytes| decode::<Seq<(Option<i64>, &str)>>(bytes).map(Vec::from_iter);
        prop_assert_eq!(read(&bytes), Ok(rows));
        for len in 0..bytes.len() {
            prop_assert_eq!(read(&bytes[..len]), Err(DecodeError::Truncated));
        }
    }
}
