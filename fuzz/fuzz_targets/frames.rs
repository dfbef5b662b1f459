//! However a stream is cut into reads, the same frames come out, and they are its very bytes.

#![no_main]

use std::io::Read;

use jitport_core::connection::{Connection, Deframer, Limits};
use jitport_core::internal::fake::Fake;
use libfuzzer_sys::fuzz_target;

/// The bytes of the frames that came out, and why the stream ended.
fn deframe(mut stream: &[u8], buffer_len: usize, read_len: usize) -> (Vec<u8>, String) {
    let (fake, limits) = (Fake::with_page_size(256), Limits::new().max_frame_size(1 << 16));
    let mut deframer = Deframer::new(&fake, buffer_len, limits).unwrap();
    let mut roles = [Connection::executor(&fake, limits), Connection::controller(&fake, limits)];
    let mut bytes = Vec::new();
    let ending = loop {
        match deframer.next_frame() {
            Ok(Some(frame)) => {
                bytes.extend(frame.header().into_iter().flat_map(u64::to_le_bytes));
                bytes.extend(frame.payload());
                drop(roles[read_len % 2].handle_frame(frame));
            }
            Ok(None) => {
                let len = (&mut stream).take(read_len as u64).read(deframer.space()).unwrap();
                if let Err(ending) = deframer.advance(len) {
                    break ending.to_string();
                }
            }
            Err(ending) => break ending.to_string(),
        }
    };
    drop((deframer, roles));
    fake.assert_nothing_held();
    (bytes, ending)
}

fuzz_target!(|input: (u8, u8, &[u8])| {
    let (buffer_len, read_len, stream) = input;
    let in_pieces = deframe(stream, buffer_len.into(), usize::from(read_len) + 1);
    assert!(stream.starts_with(&in_pieces.0));
    assert_eq!(in_pieces, deframe(stream, 8192, 8192));
});
