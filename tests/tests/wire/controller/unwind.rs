//! Code with an unwind table, and the registries that hear of such things.

use std::ops::Range;

use super::{
    Executor,
    library::Habits,
    sps::{decode, encode},
};

const STRIDE: usize = 16;

/// Code that calls on, and how to unwind it.
struct Machine {
    calls_next: [u8; STRIDE],
    calls_argument: [u8; STRIDE],
    /// Version 1, relative 32-bit addresses, and where the frame and the return address start out.
    common_entry: [u8; 24],
    /// No augmentation, and what the first 4 bytes of code change.
    rules: [u8; 8],
}

const MACHINE: Machine = cfg_select! {
    target_arch = "x86_64" => Machine {
        // sub rsp, 8; call; add rsp, 8; ret
        calls_next: *b"\x48\x83\xec\x08\xe8\x07\0\0\0\x48\x83\xc4\x08\xc3\xcc\xcc",
        calls_argument: *b"\x48\x83\xec\x08\xff\xd7\x90\x90\x90\x48\x83\xc4\x08\xc3\xcc\xcc",
        common_entry: *b"\x14\0\0\0\0\0\0\0\x01zR\0\x01\x78\x10\x01\x1b\x0c\x07\x08\x90\x01\0\0",
        rules: [0, 0x44, 0x0e, 16, 0, 0, 0, 0],
    },
    target_arch = "aarch64" => Machine {
        // stp x29, x30, [sp, -16]!; bl or blr; ldp x29, x30, [sp], 16; ret
        calls_next: *b"\xfd\x7b\xbf\xa9\x03\0\0\x94\xfd\x7b\xc1\xa8\xc0\x03\x5f\xd6",
        calls_argument: *b"\xfd\x7b\xbf\xa9\0\0\x3f\xd6\xfd\x7b\xc1\xa8\xc0\x03\x5f\xd6",
        common_entry: *b"\x14\0\0\0\0\0\0\0\x01zR\0\x01\x78\x1e\x01\x1b\x0c\x1f\0\0\0\0\0",
        rules: [0, 0x44, 0x0e, 16, 0x9d, 2, 0x9e, 1],
    },
};

/// Three functions at `offset`, each of which calls the next, and the last its argument. Also the
/// place of their `.eh_frame` section, which follows them.
pub(crate) fn throwing_page(offset: usize) -> (Vec<u8>, Range<u64>) {
    let mut page = vec![0xcc; offset];
    page.extend([MACHINE.calls_next, MACHINE.calls_next, MACHINE.calls_argument].concat());
    let table = page.len();
    page.extend(MACHINE.common_entry);
    for function in (offset..table).step_by(STRIDE) {
        let (to_common, to_code) = (page.len() + 4 - table, page.len() + 8 - function);
        page.extend(encode((20u32, to_common as u32, -(to_code as i32), STRIDE as u32)));
        page.extend(MACHINE.rules);
    }
    page.extend([0; 4]);
    let range = table as u64..page.len() as u64;
    (page, range)
}

impl Executor {
    /// Calls `function` with a callback that throws 42, and returns what was caught.
    pub(crate) fn catch_through(&mut self, habits: &Habits, function: u64) -> i32 {
        self.write(habits.argument, &encode(function));
        self.run(habits.catch_through_argument)
    }

    /// The images in the list that gdb reads, whose links must agree in both directions.
    pub(crate) fn debug_objects(&mut self) -> Vec<u64> {
        let descriptor = self.exported("__jit_debug_descriptor");
        let (version, _action, _changed, mut entry): (u32, u32, u64, u64) =
            decode(&self.read(descriptor, 24));
        assert_eq!(version, 1);
        let (mut images, mut came_from) = (Vec::new(), 0);
        while entry != 0 {
            let (next, previous, image): (u64, u64, u64) = decode(&self.read(entry, 24));
            assert_eq!(previous, came_from);
            images.push(image);
            (came_from, entry) = (entry, next);
        }
        images
    }
}
