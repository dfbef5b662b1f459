//! Whatever decodes must encode to the very bytes that it was read from.

#![no_main]

use jitport::Report;
use jitport::internal::isolation::{Outcome, Request};
use jitport_core::connection::Setup;
use jitport_core::connection::sps::{self, Decode, Encode, Expected, Seq, SeqOf, Status};
use jitport_core::memory::slab::{ActionPair, Segment};
use jitport_core::platform::{Addr, Span};
use libfuzzer_sys::fuzz_target;

fn bytes_of(value: impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode(&mut |part| bytes.extend_from_slice(part));
    bytes
}

fn exact<'a, T: Decode<'a>, E: Encode>(data: &'a [u8], again: impl FnOnce(T) -> E) {
    let mut rest = data;
    if let Ok(value) = T::decode(&mut rest) {
        assert_eq!(bytes_of(again(value)), data[..data.len() - rest.len()]);
    }
}

/// For types with several spellings of one value.
macro_rules! stable {
    ($data:expr, $type:ty) => {
        if let Ok(value) = sps::decode::<$type>($data) {
            assert_eq!(sps::decode::<$type>(&bytes_of(&value)), Ok(value));
        }
    };
}

fuzz_target!(|data: &[u8]| {
    exact(data, |value: (u8, i16, bool, Option<Span>, &str)| value);
    exact(data, |value: Status<&str>| value);
    exact(data, |value: Expected<Vec<Option<(Addr, u16)>>, &str>| value);
    exact(data, |value: Seq<(&[u8], Vec<String>)>| SeqOf(value));
    exact(data, |it: Setup| (it.triple, it.page_size, SeqOf(it.values), SeqOf(it.symbols)));
    stable!(data, (Vec<Segment>, Vec<ActionPair>));
    stable!(data, Report);
    stable!(data, Outcome);
    exact(data, |request: Request| request);
    if let Ok(report) = sps::decode::<Report>(data) {
        assert!(!report.to_string().contains(char::is_control));
    }
});
