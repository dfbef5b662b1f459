//! Any format and arguments print within their limit, and the engine's three passes agree.

#![no_main]

use jitport_core::internal::mailbox::printf::{Format, Packing, PrintfError};
use libfuzzer_sys::fuzz_target;

fn print(
    format: Format,
    block: &[u8],
    string: &[u8],
    limit: usize,
) -> (Vec<u8>, Result<usize, PrintfError>) {
    let mut strings = format.strings(block).map(|_| string);
    let mut text = Vec::new();
    let outcome = format.print(block, &mut strings, limit, |part| text.extend_from_slice(part));
    assert!(text.len() <= limit);
    if let Ok(len) = outcome {
        assert_eq!(len, text.len());
        assert_eq!(strings.next(), None, "a string was fetched and not printed");
    }
    (text, outcome)
}

fuzz_target!(|input: (bool, u16, &[u8], &[u8], &[u8])| {
    let (is_packed, limit, string, block, text) = input;
    let format = Format::new(text, if is_packed { Packing::Packed } else { Packing::Aligned });
    let (len, limit) = (format.block_len(), usize::from(limit));

    let (_, outcome) = print(format, block, string, limit);
    assert!(outcome.is_err() || len <= block.len(), "printed with arguments missing");

    // The block that the host asks for is enough, and nothing after it is read.
    let mut exact: Vec<u8> = block.iter().chain(&[1]).copied().cycle().take(len).collect();
    let (text, outcome) = print(format, &exact, string, limit);
    assert_ne!(outcome, Err(PrintfError::TooFewArguments));
    exact.extend([0xff; 16]);
    assert_eq!(print(format, &exact, string, limit), (text.clone(), outcome));

    if outcome.is_ok() && !text.is_empty() {
        assert_eq!(print(format, &exact, string, text.len()).1, outcome);
        let limit = text.len() - 1;
        assert_eq!(print(format, &exact, string, limit).1, Err(PrintfError::TooLong { limit }));
    }
});
