//! What the property tests of this crate's parsers share.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Bytes that get further into a decoder than uniform ones do: mostly small counts, flags and text.
pub(crate) fn plausible_sps() -> impl Strategy<Value = Vec<u8>> {
    let word = prop_oneof![6 => 0..3u64, 1 => any::<u64>(), 1 => Just(u64::MAX)];
    let piece = prop_oneof![
        6 => word.prop_map(|word| word.to_le_bytes().to_vec()),
        1 => (0..2u8).prop_map(|flag| vec![flag]),
        1 => "[a\n\x1b\0]{0,3}".prop_map(|text| {
            [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
        }),
    ];
    prop::collection::vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}
