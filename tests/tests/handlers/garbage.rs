//! Waves that keep to each opcode's steps and to nothing else.

use fastrand::Rng;
use jitport::device::{Blocking, Paths, StallError};
use jitport_tests::emulator::rounds;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use jitport_tests::workshop::Workshop;

use crate::formats::pick;
use crate::rig::Rig;

/// The device's steps for opcodes 0 to 29. `s` sends a packet and `r` receives one, `S` and `R` do
/// so with streams, and `%` sends strings for as long as they are asked for.
const STEPS: [&str; 30] = [
    "s", "srs", "Sr", "Sr", "sSr", "Sr", "sRr", "sR", "Ssr", "sr", "sr", "s", "Ssr", "srs", "sr",
    "sr", "sr", "sr", "sr", "sr", "sr", "SrS%", "SrS%", "sSrS%", "SrS%", "SrS%", "sSrS%", "Sr",
    "SSr", "Sr",
];

pub(crate) fn tests() -> Vec<Trial> {
    tests![the_server_keeps_in_step_whatever_the_values]
}

fn the_server_keeps_in_step_whatever_the_values() -> Outcome {
    let (workshop, mut rng) = (Workshop::new(), Rng::with_seed(3));
    let rig =
        Rig::new(|libc| libc.allow(Paths::beneath(workshop.path()).unwrap()).on_exit(|_, _| {}));
    for round in 0..rounds(3000) as u64 {
        let opcode = rng.usize(..STEPS.len());
        rig.lanes(rng.u64(..) & rng.u64(..) & rng.u64(..)).call(opcode as u32, |wave| {
            STEPS[opcode].chars().try_for_each(|step| take(step, wave, &mut rng))
        });
        assert_eq!(rig.ask(0x8000, &[round]), round as i64 + 1, "after opcode {opcode}");
    }
    rig.server.stop().unwrap();
    assert_eq!((rig.server.unhandled(), rig.device.allocations()), (0, 0));
    Ok(())
}

fn take(step: char, wave: &mut Blocking, rng: &mut Rng) -> Result<(), StallError> {
    match step {
        's' => wave.send(|_| std::array::from_fn(|_| word(rng))),
        'r' => wave.recv(|_, _| {}),
        'S' => {
            let texts: Vec<_> = (0..wave.width()).map(|_| text(rng)).collect();
            wave.send_stream(|lane| &texts[lane])
        }
        'R' => wave.recv_bytes().map(drop),
        _ => loop {
            let mut is_asked = false;
            wave.recv(|_, [_, address, ..]| is_asked |= address != 0)?;
            if !is_asked {
                return Ok(());
            }
            take('S', wave, rng)?;
        },
    }
}

/// Often a handle, a length, a mode or an extreme.
fn word(rng: &mut Rng) -> u64 {
    match rng.u8(..4) {
        0 => rng.u64(..4),
        1 => rng.u64(..64) * 4,
        2 => u64::from_le_bytes(*pick(rng, &[b"r\0______", b"w+\0_____", b"a+x+++++"])),
        _ => pick(rng, &[u64::MAX, u64::MAX >> 1, 1 << 63, 1 << 31, u32::MAX.into()]),
    }
}

/// Often a format or a relative path.
fn text(rng: &mut Rng) -> Vec<u8> {
    let parts = [
        "%", "%", "%s", "%ls", "1$", "*", ".", "l", "a", "d", "g", "c", "n", "9", "\0", "a/",
        "\u{ff}",
    ];
    let len = pick(rng, &[0, 1, 2, 8, 60]);
    (0..len).flat_map(|_| pick(rng, &parts).bytes()).collect()
}
