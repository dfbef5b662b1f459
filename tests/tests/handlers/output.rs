//! Writing and printing, a wave at a time.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread;

use fastrand::Rng;
use jitport::device::{HostDevice, HostOptions, Libc, Options, Server};
use jitport_core::internal::mailbox::printf::Packing;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::formats::{Call, Value, pick};
use crate::kernel::{FERROR, Kernel, PUTS, STDERR, STDOUT, results};
use crate::rig::{LIMIT, Notes, Rig};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        a_waves_lanes_come_out_in_order_in_one_write,
        puts_adds_a_newline_and_counts_it,
        a_full_sink_tells_each_lane_how_much_of_its_text_it_took,
        a_lane_with_fewer_strings_than_its_neighbour_prints_its_own,
        wide_strings_are_fetched_in_pieces_and_never_beyond_their_end,
        a_wide_string_ends_with_an_empty_reply_or_with_the_address_space,
        a_lane_whose_printf_fails_prints_nothing_and_spoils_no_other,
        a_lane_that_writes_too_much_spoils_no_other,
        a_format_is_logged_as_text,
        a_wave_that_stalls_inside_printf_holds_up_no_other,
        a_full_pipe_holds_up_only_the_waves_that_print_to_it,
        text_is_not_made_faster_than_it_is_written,
        a_writer_that_panics_fails_one_call,
        the_lines_of_many_waves_are_whole,
    ];
    tests.extend(tests![for [1, 32, 64] => generated_waves_print_as_the_c_library_does]);
    tests
}

fn generated_waves_print_as_the_c_library_does(width: u32) -> Outcome {
    let (rig, mut rng) = (Rig::of_width(width, |libc| libc), Rng::with_seed(width.into()));
    for round in 0..60 {
        let all = u64::MAX >> (64 - width);
        let lanes = if round % 4 == 0 { all } else { (rng.u64(..) & all).max(1) };
        let calls: Vec<_> = (0..width).map(|_| Call::draw(&mut rng, 5)).collect();
        let packing = pick(&mut rng, &[Packing::Aligned, Packing::Packed]);
        let (stream, sink) = pick(&mut rng, &[(STDOUT, &rig.stdout), (STDERR, &rig.stderr)]);

        let results = rig.lanes(lanes).printf_each(stream, packing, |lane| &calls[lane].0);

        let active = calls.iter().enumerate().filter(|(lane, _)| lanes >> lane & 1 == 1);
        let texts: Vec<_> = active.map(|(_, (_, text))| text.clone()).collect();
        assert_eq!(sink.take().concat(), texts.concat());
        assert!(results.into_iter().eq(texts.iter().map(|text| text.len() as i64)));
    }
    rig.assert_quiet();
    Ok(())
}

fn a_waves_lanes_come_out_in_order_in_one_write() -> Outcome {
    let rig = Rig::of_width(64, |libc| libc);
    let data: Vec<_> = (0..64).map(|lane| vec![lane as u8; 3 * lane]).collect();
    let kernel = rig.lanes(1 << 63 | 1 << 19 | 0b11);
    assert_eq!(kernel.write_each(|_| STDERR, |lane| &data[lane]), [0, 3, 57, 189]);
    assert_eq!(rig.stderr.take(), [[&data[1][..], &data[19], &data[63]].concat()]);
    assert_eq!(rig.stdout.text(), "");
    Ok(())
}

fn puts_adds_a_newline_and_counts_it() -> Outcome {
    let rig = Rig::new(|libc| libc);
    let lines = ["", "unused", "third"];
    let counts = rig.lanes(0b101).call(PUTS, |wave| {
        wave.send_stream(|lane| lines[lane].as_bytes())?;
        results(wave)
    });
    assert_eq!((counts, rig.stdout.text()), (vec![1, 6], "\nthird\n".into()));
    Ok(())
}

/// Takes a byte at a time until it is full.
struct Cramped(usize, Notes<Vec<u8>>);

impl Write for Cramped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = self.0.checked_sub(1).ok_or(io::ErrorKind::StorageFull)?;
        self.1.write(&bytes[..1])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn a_full_sink_tells_each_lane_how_much_of_its_text_it_took() -> Outcome {
    let taken = Notes::new();
    let rig =
        Rig::new(|libc| libc.stdout(Cramped(6, taken.clone())).stderr(Cramped(6, taken.clone())));
    assert_eq!(rig.ask(FERROR, &[STDOUT]), 0);
    assert_eq!(rig.lanes(0b111).write_each(|_| STDOUT, |_| b"abcd"), [4, 2, 0]);
    assert_eq!(rig.ask(FERROR, &[STDOUT]), 1);

    let call = Call::new("%d", [Value::Int(1234)]);
    assert_eq!(rig.lanes(0b111).printf_each(STDERR, Packing::Packed, |_| &call), [4, -1, -1]);
    assert_eq!(taken.text(), "abcdab123412");
    Ok(())
}

/// LLVM's server takes the filler that such a lane sends for one of its strings.
fn a_lane_with_fewer_strings_than_its_neighbour_prints_its_own() -> Outcome {
    let rig = Rig::new(|libc| libc);
    let calls = [
        Call::new("%s %s %s\n", ["a", "", "c"].map(Value::string)),
        Call::new("%s %s\n", [Value::String(None), Value::string("only")]),
        Call::new("none\n", []),
    ];
    assert_eq!(
        rig.lanes(0b111).printf_each(STDOUT, Packing::Packed, |lane| &calls[lane]),
        [5, 12, 5]
    );
    assert_eq!(rig.stdout.text(), "a  c\n(null) only\nnone\n");
    Ok(())
}

fn wide_strings_are_fetched_in_pieces_and_never_beyond_their_end() -> Outcome {
    let rig = Rig::new(|libc| libc);
    // These have their zero bytes in every place, and the last array has no NUL.
    let calls = [
        Call::new("%ls %s\n", [Value::wide("aĀ€𐀀𝄞"), Value::string("narrow")]),
        Call::new("[%ls%-4.3ls]\n", [Value::wide(""), Value::wide("éé")]),
        Call::new("%.2ls\n", [Value::Wide(vec![*b"o\0\0\0", *b"k\0\0\0"])]),
    ];
    assert_eq!(
        rig.lanes(0b111).printf_each(STDOUT, Packing::Packed, |lane| &calls[lane]),
        [22, 7, 3]
    );
    assert_eq!(rig.stdout.text(), "aĀ€𐀀𝄞 narrow\n[é  ]\nok\n");
    Ok(())
}

fn a_wide_string_ends_with_an_empty_reply_or_with_the_address_space() -> Outcome {
    let rig = Rig::new(|libc| libc);
    for (address, reply) in [(8, &b""[..]), (u64::MAX, b"\0")] {
        let printed = rig.call(21, |wave| {
            wave.send_stream(|_| b"<%ls>\0")?;
            results(wave)?;
            let block = address.to_le_bytes();
            wave.send_stream(|_| &block)?;
            wave.recv(|_, [_, asked, ..]| assert_eq!(asked, address))?;
            wave.send_stream(|_| reply)?;
            results(wave)
        });
        assert_eq!((printed, rig.stdout.text()), (vec![2], "<>".into()));
    }
    Ok(())
}

fn a_lane_whose_printf_fails_prints_nothing_and_spoils_no_other() -> Outcome {
    let rig = Rig::new(|libc| libc);
    let good = Call::new("<%s%s%s>", ["a", "b", "c"].map(Value::string));
    let long = |len| Value::string("x".repeat(len));
    let too_long = "printf: more than 40000 bytes at once";
    for (bad, complaint) in [
        (Call::new("%d %d", [Value::Int(1)]), r#"more conversions than arguments, in "%d %d""#),
        (Call::new("a%2000000000d", [Value::Int(1)]), "longer than the limit of 40000 bytes"),
        (Call::new("a%2$d", [Value::Int(1), Value::Int(2)]), "without a gap"),
        (
            Call::new("a%ls", [Value::Wide(vec![[0, 0xd8, 0, 0], [0; 4]])]),
            "0xd800 is not a character",
        ),
        (Call::new(&"x".repeat(LIMIT), []), too_long),
        (Call::new(&"%n".repeat(LIMIT / 8 + 1), vec![Value::Long(8); LIMIT / 8 + 1]), too_long),
        (Call::new("%.1s%s", [long(LIMIT), long(1)]), too_long),
        (Call::new("%.1s%.1s%s", [long(LIMIT / 2), long(LIMIT / 2), long(1)]), too_long),
    ] {
        let call = |lane| if lane == 1 { &bad } else { &good };
        assert_eq!(rig.lanes(0b111).printf_each(STDOUT, Packing::Aligned, call), [5, -1, 5]);
        assert_eq!(rig.stdout.text(), "<abc><abc>");
        rig.assert_logged(complaint);
    }
    assert_eq!(rig.fprintf(STDOUT, &Call::new("%s!", [long(LIMIT - 1)])), LIMIT as i64);
    Ok(())
}

fn a_lane_that_writes_too_much_spoils_no_other() -> Outcome {
    let (rig, data) = (Rig::new(|libc| libc), [b'x'; LIMIT + 1]);
    let lens = [LIMIT, LIMIT + 1, LIMIT, LIMIT + 1, 1];
    let counts = rig.lanes(0b11111).write_each(|_| STDOUT, |lane| &data[..lens[lane]]);
    assert_eq!(counts, [LIMIT as i64, 0, LIMIT as i64, 0, 1]);
    assert_eq!(rig.stdout.text().len(), 2 * LIMIT + 1);
    assert_eq!(rig.ask(FERROR, &[STDOUT]), 1);
    rig.assert_logged("fwrite: more than 40000 bytes at once");
    Ok(())
}

fn a_format_is_logged_as_text() -> Outcome {
    let rig = Rig::new(|libc| libc);
    let format = format!("\x1b[2J\n%d{}", "x".repeat(300));
    assert_eq!(rig.fprintf(STDOUT, &Call::new(&format, [])), -1);
    rig.assert_logged(&format!(r#""\u{{1b}}[2J\n%d{}"..."#, "x".repeat(193)));
    Ok(())
}

fn a_wave_that_stalls_inside_printf_holds_up_no_other() -> Outcome {
    let rig = Rig::new(|libc| libc);
    let meanwhile = |text| assert_eq!(rig.fprintf(STDOUT, &Call::new(text, [])), 2);
    let printed = rig.call(21, |wave| {
        wave.send_stream(|_| b"%s\0")?;
        assert_eq!(results(wave)?, [8]);
        meanwhile("1 ");
        wave.send_stream(|_| &[9, 0, 0, 0, 0, 0, 0, 0])?;
        wave.recv(|_, [_, address, ..]| assert_eq!(address, 9))?;
        meanwhile("2 ");
        wave.send_stream(|_| b"late\0")?;
        results(wave)
    });
    assert_eq!((printed, rig.stdout.text()), (vec![4], "1 2 late".into()));
    Ok(())
}

fn a_full_pipe_holds_up_only_the_waves_that_print_to_it() -> Outcome {
    let (mut reader, writer) = io::pipe().unwrap();
    let (rig, data) = (Rig::new(|libc| libc.stdout(writer)), [b'x'; LIMIT]);
    thread::scope(|scope| {
        let printer = scope.spawn(|| rig.lanes(0b1111).write_each(|_| STDOUT, |_| &data));
        // The write has begun, and no pipe of the default size has room for the rest.
        reader.read_exact(&mut [0]).unwrap();
        assert_eq!((rig.fwrite(STDERR, "aside"), rig.ask(FERROR, &[STDOUT])), (5, 0));
        assert!(!printer.is_finished());
        reader.read_exact(&mut vec![0; 4 * LIMIT - 1]).unwrap();
        assert_eq!(printer.join().unwrap(), [LIMIT as i64; 4]);
    });
    drop(rig);
    assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    Ok(())
}

/// A short request can ask for a long text. The second wave's lacks its argument, which the server
/// notices only when it makes that text.
fn text_is_not_made_faster_than_it_is_written() -> Outcome {
    const LONG: usize = 16 << 20;
    let (mut reader, writer) = io::pipe().unwrap();
    let log = Notes::new();
    let (notes, image) = (log.clone(), HostDevice::new(HostOptions::new()).image());
    let server = Server::new(Options::new().log(move |event| notes.push(event.to_string())));
    server.register(Arc::new(Libc::new().stdout(writer))).unwrap();
    server.attach(image.clone()).unwrap();
    let (kernel, long) = (Kernel::new(image), Call::new(&format!("%{LONG}d"), [Value::Int(1)]));
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(kernel.fprintf(STDOUT, &long), LONG as i64));
        reader.read_exact(&mut [0]).unwrap();
        let printed = kernel.call(21, |wave| {
            wave.send_stream(|_| b"%d\0")?;
            results(wave)?;
            wave.send_stream(|_| &[])?;
            // After two more calls, a whole scan has followed that send.
            assert_eq!([(); 2].map(|()| kernel.ask(FERROR, &[STDOUT])), [0; 2]);
            assert_eq!(log.take(), [""; 0]);
            reader.read_exact(&mut vec![0; LONG - 1]).unwrap();
            results(wave)
        });
        assert_eq!((printed, log.take().len()), (vec![-1], 1));
    });
    Ok(())
}

struct Touchy;

impl Write for Touchy {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        assert_ne!(bytes, b"boo");
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn a_writer_that_panics_fails_one_call() -> Outcome {
    let rig = Rig::new(|libc| libc.stdout(Touchy));
    assert_eq!(["boo", "sorry"].map(|text| rig.fwrite(STDOUT, text)), [0, 5]);
    rig.assert_logged("fwrite: the stream's writer panicked");
    Ok(())
}

fn the_lines_of_many_waves_are_whole() -> Outcome {
    let rig = Rig::new(|libc| libc);
    let word = |wave: i32| wave.to_string().repeat(70);
    thread::scope(|scope| {
        for wave in 0..12 {
            let call = Call::new("%d %s\n", [Value::Int(wave), Value::string(word(wave))]);
            let kernel = rig.lanes(0xf0f);
            scope.spawn(move || {
                (0..10).for_each(|_| drop(kernel.printf_each(STDOUT, Packing::Packed, |_| &call)));
            });
        }
    });
    let text = rig.stdout.text();
    for wave in 0..12 {
        let line = format!("{wave} {}", word(wave));
        assert_eq!(text.lines().filter(|&other| other == line).count(), 80);
    }
    assert_eq!(text.lines().count(), 960);
    Ok(())
}
