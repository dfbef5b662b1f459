//! The limit on what all the open calls hold together.

use std::io;

use jitport::device::{Libc, Options};
use jitport_core::internal::mailbox::printf::Packing;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::formats::{Call, Value};
use crate::kernel::{FERROR, STDIN, STDOUT, packet, results};
use crate::rig::Rig;

const SHARED: usize = 50_000;
/// What one call may hold while no other is open.
const ROOM: usize = SHARED + (16 << 10);
const COMPLAINT: &str = "the open calls would hold more than 50000 bytes";

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        the_lanes_of_a_write_share_the_limit,
        the_lanes_of_a_read_share_the_limit,
        the_strings_of_a_printf_share_the_limit,
        a_stalled_wave_holds_what_it_has_sent_and_fails_no_short_call,
    ]
}

fn rig() -> Rig {
    let libc = Libc::new().stdin(io::repeat(b'x')).stdout(io::sink());
    Rig::with_options(Options::new().max_buffered(SHARED), 32, libc.on_host_call(|_, _| 7))
}

fn the_lanes_of_a_write_share_the_limit() -> Outcome {
    let (rig, data) = (rig(), [0; ROOM / 2]);
    for _ in 0..2 {
        let mut counts = rig.lanes(0b1111).write_each(|_| STDOUT, |_| &data);
        counts.sort_unstable();
        assert_eq!(counts, [0, 0, data.len() as i64, data.len() as i64]);
        rig.assert_logged(COMPLAINT);
    }
    Ok(())
}

fn the_lanes_of_a_read_share_the_limit() -> Outcome {
    let rig = rig();
    for _ in 0..2 {
        let counts = rig.lanes(0b1111).call(6, |wave| {
            wave.send(|_| packet(&[30_000, STDIN]))?;
            wave.recv_bytes()?;
            results(wave)
        });
        assert_eq!(counts, [30_000, 30_000, ROOM as i64 - 60_000, 0]);
        rig.assert_logged(COMPLAINT);
    }
    assert_eq!(rig.ask(FERROR, &[STDIN]), 1);
    Ok(())
}

fn the_strings_of_a_printf_share_the_limit() -> Outcome {
    let rig = rig();
    let long = Call::new("%s", [Value::string("x".repeat(30_000))]);
    let mut counts = rig.lanes(0b111).printf_each(STDOUT, Packing::Packed, |_| &long);
    counts.sort_unstable();
    assert_eq!(counts, [-1, 30_000, 30_000]);
    rig.assert_logged(COMPLAINT);

    // The host's note of each string counts too.
    let many = Call::new(&"%s".repeat(3000), vec![Value::string(""); 3000]);
    assert_eq!(rig.fprintf(STDOUT, &many), -1);
    rig.assert_logged(COMPLAINT);
    Ok(())
}

fn a_stalled_wave_holds_what_it_has_sent_and_fails_no_short_call() -> Outcome {
    let (rig, data) = (rig(), [0; ROOM / 2]);
    let answers = rig.lanes(0b11).call(12, |wave| {
        wave.send_stream(|_| &data)?;
        // The last packet has been taken once the port can be written again.
        wave.send(|lane| {
            if lane == 0 {
                assert_eq!(rig.fwrite(STDOUT, &data[..16 << 10]), 16 << 10);
                assert_eq!(rig.fwrite(STDOUT, &data[..(16 << 10) + 1]), 0);
            }
            packet(&[])
        })?;
        results(wave)
    });
    rig.assert_logged(COMPLAINT);
    assert_eq!((answers, rig.fwrite(STDOUT, data)), (vec![7, 7], data.len() as i64));
    Ok(())
}
