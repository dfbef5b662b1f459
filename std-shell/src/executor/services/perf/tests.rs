use std::fs::File;
use std::io::{Read, Seek};

use proptest::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};

use super::*;
use crate::seeded::{plausible_sps, seeded};
use crate::tools::jitdump::RECORD_HEADER_LEN;

/// The kind and body of each record that `batch` writes, whose sizes must add up.
fn records_of(batch: &[u8]) -> (bool, Vec<(u32, Vec<u8>)>) {
    let mut file: File = memfd_create(c"dump", MemfdFlags::CLOEXEC).unwrap().into();
    let mut dump = Dump::writing_to(file.try_clone().unwrap()).unwrap();
    let is_accepted = write_batch(&mut dump, batch).is_ok();
    let (mut bytes, mut records) = (Vec::new(), Vec::new());
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    let mut rest = &bytes[..];
    while let [k0, k1, k2, k3, l0, l1, l2, l3, ..] = *rest {
        let record = rest.split_off(..u32::from_ne_bytes([l0, l1, l2, l3]) as usize).unwrap();
        records.push((u32::from_ne_bytes([k0, k1, k2, k3]), record[RECORD_HEADER_LEN..].to_vec()));
    }
    assert!(rest.is_empty());
    (is_accepted, records)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_batch_leaves_whole_records(batch in plausible_sps()) {
        let (_, records) = records_of(&batch);
        prop_assert!(records.iter().all(|(kind, _)| [0, 2, 4].contains(kind)));
    }

    #[test]
    fn a_function_follows_its_frames_and_lines(
        (code, frames) in ("[a-z]{1,40}", "[A-Z]{0,40}"),
        (name, header, claimed_header_len) in ("[a\0]{0,5}", "[0-9]{0,12}", 0..3u64),
    ) {
        let (at, len) = (Addr::from_ptr(code.as_ptr()), code.len() as u64);
        let load = ((0u32, 0u32), 0u32, 0u32, at, at, len, 0u64, &*name);
        let lines = ((2u32, 0u32), at, 1u64, (at, 7u32, 0u32, "a.c"));
        let size = frames.len() as u64 + claimed_header_len;
        let frames_at = Addr::from_ptr(frames.as_ptr());
        let unwind = ((4u32, 1u32), size, claimed_header_len, size, Addr::NULL, &*header, frames_at);
        let batch = sps::encode(&Os, &(1u64, load, 1u64, lines, unwind)).unwrap();

        let (is_accepted, records) = records_of(&batch);
        let [(4, unwind), (2, lines), (0, load)] = &records[..] else { panic!("{records:?}") };
        prop_assert!(is_accepted);
        let data = [frames, header.clone()].concat();
        let sizes = [data.len() as u64, header.len() as u64, 0].map(u64::to_ne_bytes);
        prop_assert!(unwind.starts_with(&[sizes.as_flattened(), data.as_bytes()].concat()));
        prop_assert!(lines.ends_with(b"a.c\0"));
        let name = name.split('\0').next().unwrap();
        let tail = format!("{name}\0{code}");
        prop_assert_eq!(&load[40..], tail.as_bytes());
    }
}
