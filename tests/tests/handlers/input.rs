//! Standard input, which may be long in coming.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::mpsc;
use std::thread;

use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::kernel::{CLEARERR, FEOF, FERROR, FSEEK, FTELL, STDIN, STDOUT, UNGETC};
use crate::rig::Rig;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        lanes_take_lines_in_turn,
        a_wave_that_waits_for_input_holds_up_no_other,
        the_end_of_input_lasts_until_it_is_cleared,
        input_that_fails_sets_the_error_flag,
        standard_streams_go_one_way_and_cannot_seek,
    ]
}

/// No read goes past the end of one of its pieces.
struct Pieces(VecDeque<io::Result<&'static str>>);

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let piece = self.0.pop_front().expect("no read beyond what the device asks for")?;
        let len = piece.as_bytes().read(buffer)?;
        if len < piece.len() {
            self.0.push_front(Ok(&piece[len..]));
        }
        Ok(len)
    }
}

fn reading(pieces: impl Into<Vec<io::Result<&'static str>>>) -> Rig {
    Rig::new(|libc| libc.stdin(Pieces(pieces.into().into())))
}

fn lanes_take_lines_in_turn() -> Outcome {
    let rig = reading(["on", "e\ntw", "o\n\nlast", ""].map(Ok));
    let lines = rig.lanes(0b101_1011).fgets_each(STDIN, 80);
    let expected = [Some("one\n"), Some("two\n"), Some("\n"), Some("last"), None];
    assert_eq!(lines, expected.map(|line| line.map(Vec::from)));
    Ok(())
}

/// Says when it is read.
struct Watched(io::PipeReader, mpsc::Sender<()>);

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let _ = self.1.send(());
        self.0.read(buffer)
    }
}

fn a_wave_that_waits_for_input_holds_up_no_other() -> Outcome {
    let ((reader, mut writer), (sender, reads)) = (io::pipe().unwrap(), mpsc::channel());
    let rig = Rig::new(|libc| libc.stdin(Watched(reader, sender)));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| rig.fgets(STDIN, 80));
        for piece in ["half ", "a line\n"] {
            reads.recv().unwrap();
            assert_eq!(rig.fwrite(STDOUT, "?"), 1);
            assert_eq!(rig.ask(FEOF, &[STDIN]), 0);
            writer.write_all(piece.as_bytes()).unwrap();
        }
        assert_eq!(waiter.join().unwrap().unwrap(), b"half a line\n");
    });
    Ok(())
}

fn the_end_of_input_lasts_until_it_is_cleared() -> Outcome {
    let rig = reading(["ab", "", "cd"].map(Ok));
    assert_eq!(rig.fread(STDIN, 3), b"ab");
    assert_eq!((rig.fread(STDIN, 1), rig.ask(FEOF, &[STDIN])), (vec![], 1));
    rig.ask(CLEARERR, &[STDIN]);
    assert_eq!(rig.ask(UNGETC, &[u64::from(b'!'), STDIN]), i64::from(b'!'));
    assert_eq!(rig.fread(STDIN, 3), b"!cd");
    assert_eq!([rig.ask(FEOF, &[STDIN]), rig.ask(FERROR, &[STDIN])], [0, 0]);
    Ok(())
}

fn input_that_fails_sets_the_error_flag() -> Outcome {
    let (interrupted, broken) = (io::ErrorKind::Interrupted, io::ErrorKind::BrokenPipe);
    let rig = reading([Ok("a"), Err(interrupted.into()), Ok("b"), Err(broken.into())]);
    assert_eq!(rig.fread(STDIN, 3), b"ab");
    assert_eq!([rig.ask(FEOF, &[STDIN]), rig.ask(FERROR, &[STDIN])], [0, 1]);
    Ok(())
}

fn standard_streams_go_one_way_and_cannot_seek() -> Outcome {
    let rig = reading([]);
    assert_eq!((rig.fwrite(STDIN, "x"), rig.fread(STDOUT, 1)), (0, vec![]));
    for stream in [STDIN, STDOUT] {
        assert_eq!(rig.ask(FERROR, &[stream]), 1);
        assert_eq!([rig.ask(FSEEK, &[stream, 0, 0]), rig.ask(FTELL, &[stream])], [-1, -1]);
    }
    assert_eq!(rig.ask(UNGETC, &[u64::from(b'x'), STDOUT]), -1);
    rig.assert_quiet();
    Ok(())
}
