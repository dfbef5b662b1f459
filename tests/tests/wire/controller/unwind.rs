//! Code with an unwind table, and the registries that hear of such things.

use std::ops::Range;

use super::{
    Executor,
    library::Habits,
    sps::{decode, encode},
};

/// Three functions at `offset`, each of which calls the next, and the last its argument. Also the
/// place of their `.eh_frame` section, which follows them.
pub(crate) fn throwing_page(offset: usize) -> (Vec<u8>, Range<u64>) {
    const STRIDE: usize = 16;
    const SUB_RSP_8: [u8; 4] = [0x48, 0x83, 0xec, 8];
    const CALL_NEXT: [u8; 5] = [0xe8, 7, 0, 0, 0];
    const CALL_RDI: [u8; 5] = [0xff, 0xd7, 0x90, 0x90, 0x90];
    const ADD_RSP_8_RET: [u8; 7] = [0x48, 0x83, 0xc4, 8, 0xc3, 0xcc, 0xcc];
    /// Version 1, relative 32-bit addresses, the frame at rsp+8 and the return address below it.
    const COMMON_ENTRY: &[u8; 24] =
        b"\x14\0\0\0\0\0\0\0\x01zR\0\x01\x78\x10\x01\x1b\x0c\x07\x08\x90\x01\0\0";
    /// No augmentation, and after 4 bytes of code the frame is at rsp+16.
    const RULES: [u8; 8] = [0, 0x44, 0x0e, 16, 0, 0, 0, 0];

    let mut page = vec![0xcc; offset];
    for call in [CALL_NEXT, CALL_NEXT, CALL_RDI] {
        page.extend([&SUB_RSP_8[..], &call, &ADD_RSP_8_RET].concat());
    }
    let table = page.len();
    page.extend(COMMON_ENTRY);
    for function in (offset..table).step_by(STRIDE) {
        let (to_common, to_code) = (page.len() + 4 - table, page.len() + 8 - function);
        page.extend(encode((20u32, to_common as u32, -(to_code as i32), STRIDE as u32)));
        page.extend(RULES);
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
