mod building;
mod importing;
mod reading;

use super::*;
use crate::platform::fake::Fake;
use crate::runtime::{FrameState, Key};

use Ownership::{Borrowed, Owned, Uncounted};

const X86_64: Architecture = Architecture::X86_64;
const RBX: Register = X86_64.register(3).unwrap();
const RBP: Register = X86_64.frame_pointer();
const RSP: Register = X86_64.stack_pointer();
const XMM1: Register = X86_64.register(18).unwrap();

fn key(word: usize) -> Key {
    Key::new(word).unwrap()
}

fn no_exits() -> Exits<Fake> {
    Exits::new(&Fake::with_page_size(4096))
}

/// A function with the one exit that `describe` makes.
fn one_exit(
    describe: impl FnOnce(&mut ExitDraft<'_, Fake>) -> Result<(), ExitError>,
) -> Exits<Fake> {
    let mut exits = no_exits();
    let mut draft = exits.draft(0).unwrap();
    describe(&mut draft).unwrap();
    draft.finish().unwrap();
    exits
}
