//! Reports from UndefinedBehaviorSanitizer and ConcurrencySanitizer.

use jitport::device::{Check, Finding, HostImage, Mask, Packet, Peer, Sanitizers};
use jitport_core::internal::mailbox::sanitizer::decode;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::run;
use jitport_tests::tests;

use crate::kernel::{NOOP, packet};
use crate::rig::{Notes, Rig, child};

const UNDEFINED: u32 = 0x7300_0000;
const RACE: u32 = 0x7300_0001;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        every_lanes_finding_is_delivered_before_its_image_goes,
        a_race_names_both_accesses,
        each_place_is_printed_once,
        other_opcodes_are_left_to_other_handlers,
    ]
}

/// A packet with each field at its offset, over bytes that are not zero.
fn laid_out(fields: &[(usize, &[u8])]) -> Packet {
    let mut bytes = [0xee; 64];
    for (offset, field) in fields {
        bytes[*offset..][..field.len()].copy_from_slice(field);
    }
    std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]))
}

fn shift(pc: u64, amount: u64) -> Packet {
    let [pc, data, left, right] = [pc, 0x5000, 1, amount].map(u64::to_le_bytes);
    laid_out(&[(0, &pc), (8, &data), (16, &left), (32, &right), (56, &[7]), (57, &[1])])
}

fn race(pc: u64, peer_pc: u64) -> Packet {
    laid_out(&[
        (0, [pc, peer_pc, 0x9000].map(u64::to_le_bytes).as_flattened()),
        (24, [4, 4, 0, 70_000, 2, 3].map(u32::to_le_bytes).as_flattened()),
        (48, [1023, 5, 6].map(u16::to_le_bytes).as_flattened()),
        (54, &[31, 0, 1, 8]),
    ])
}

fn post(image: &HostImage, opcode: u32, lanes: u64, report: impl FnMut(usize) -> Packet) {
    image.call(opcode, Mask::from_bits(lanes), |wave| wave.send(report)).unwrap();
}

fn every_lanes_finding_is_delivered_before_its_image_goes() -> Outcome {
    let findings = Notes::new();
    let notes = findings.clone();
    let rig = Rig::serving(64, Sanitizers::new().on_finding(move |id, it| notes.push((id, *it))));
    post(&rig.image, UNDEFINED, 1 << 63 | 1 << 40, |lane| shift(0x1234, lane as u64));
    rig.server.detach(rig.id).unwrap();

    let findings = findings.take();
    assert_eq!(findings.len(), 2);
    for ((image, finding), amount) in findings.into_iter().zip([40, 63]) {
        let Finding::UndefinedBehavior(found) = finding else { panic!("{finding}") };
        assert_eq!(
            (image, found.check, found.fatal),
            (Some(rig.id), Check::ShiftOutOfBounds, true)
        );
        assert_eq!(
            (found.pc.get(), found.data.get(), found.values()),
            (0x1234, 0x5000, &[1, amount][..])
        );
    }
    Ok(())
}

fn a_race_names_both_accesses() -> Outcome {
    let Some(Finding::DataRace(race)) = decode(RACE, &race(0x10, 0x20)) else { panic!() };
    assert_eq!((race.block, race.thread, race.lane), ([70_000, 2, 3], [1023, 5, 6], 31));
    let Peer::Access(peer) = race.peer else { panic!("{race}") };
    let accesses =
        [race.access, peer].map(|it| (it.pc.get(), it.size, it.reads, it.writes, it.atomic));
    assert_eq!(accesses, [(0x10, 4, false, true, false), (0x20, 8, true, false, true)]);
    Ok(())
}

/// A role: two images report to the default handler.
pub(crate) fn reporting() {
    let rig = Rig::serving(32, Sanitizers::new());
    let (_, other) = rig.another_image();
    for (image, opcode, report) in [
        (&rig.image, UNDEFINED, shift(0x10, 64)),
        (&rig.image, UNDEFINED, shift(0x10, 65)),
        (&rig.image, RACE, race(0x10, 0x20)),
        (&rig.image, RACE, race(0x20, 0x10)),
        (&other.image, UNDEFINED, shift(0x10, 66)),
    ] {
        post(image, opcode, 0xffff, |_| report);
        rig.server.flush().unwrap();
    }
}

fn each_place_is_printed_once() -> Outcome {
    let finished = run(&mut child("reporting"));
    finished.assert_status(0);
    let shift = "jitport: fatal undefined behavior at pc 0x10: a shift is out of range, left 0x1";
    let race = "jitport: data race at 0x9000: 4-byte write at pc 0x10 in block [70000, 2, 3], \
                thread [1023, 5, 6], lane 31, against 8-byte atomic read at pc 0x20";
    assert_eq!(finished.stderr, format!("{shift}, right 0x40\n{race}\n{shift}, right 0x42\n"));
    Ok(())
}

fn other_opcodes_are_left_to_other_handlers() -> Outcome {
    let rig = Rig::serving(32, Sanitizers::new());
    rig.call(NOOP, |wave| wave.send(|_| packet(&[])));
    rig.assert_logged("no handler knows it");
    Ok(())
}
