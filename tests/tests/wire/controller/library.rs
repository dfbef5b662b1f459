//! The functions of `programs/wrappers.c`, loaded into an executor.

use jitport_tests::{tools::Missing, workshop::Workshop};

use super::{Executor, frame::Frame, sps::encode};

/// The tag on the calls that the `relay` functions make to the controller.
const RELAY_TAG: u64 = 0x7a67_0000_0000_0001;

/// The addresses of the functions, and the library's handle.
pub(crate) struct Wrappers {
    pub(crate) library: u64,
    pub(crate) echo: u64,
    pub(crate) fail_out_of_band: u64,
    pub(crate) note: u64,
    pub(crate) note_and_fail: u64,
    pub(crate) note_string_at: u64,
    pub(crate) raise_flag: u64,
    pub(crate) spin_until_flag: u64,
    pub(crate) sleep_until_flag: u64,
    pub(crate) relay: u64,
    pub(crate) relay_from_new_thread: u64,
    pub(crate) relay_twice_and_report: u64,
    pub(crate) toggle_interrupts: u64,
    pub(crate) crowd_address_space: u64,
    pub(crate) place_before_guard: u64,
}

impl Executor {
    pub(crate) fn load_wrappers(&mut self) -> Result<Wrappers, Missing> {
        let workshop = Workshop::new();
        let path = workshop.shared_library("wrappers.c")?;
        let library = self.open(path.to_str().unwrap()).unwrap();
        let mut find = |name| self.address_of(library, name);
        Ok(Wrappers {
            library,
            echo: find("echo"),
            fail_out_of_band: find("fail_out_of_band"),
            note: find("note"),
            note_and_fail: find("note_and_fail"),
            note_string_at: find("note_string_at"),
            raise_flag: find("raise_flag"),
            spin_until_flag: find("spin_until_flag"),
            sleep_until_flag: find("sleep_until_flag"),
            relay: find("relay"),
            relay_from_new_thread: find("relay_from_new_thread"),
            relay_twice_and_report: find("relay_twice_and_report"),
            toggle_interrupts: find("toggle_interrupts"),
            crowd_address_space: find("crowd_address_space"),
            place_before_guard: find("place_before_guard"),
        })
    }

    /// Calls one of the `relay` functions, and waits until it calls back with `message`.
    ///
    /// Returns our call and then the executor's. Both are still pending.
    #[track_caller]
    pub(crate) fn start_relay(&mut self, relay: u64, message: &[u8]) -> (Frame, Frame) {
        let dispatch = self.symbol("SimpleRemoteEPC_dispatch_fn");
        let context = self.symbol("SimpleRemoteEPC_dispatch_ctx");
        let route = encode((dispatch, context, RELAY_TAG));
        let ours = self.new_call(relay, &[&route, message].concat());
        self.send([&ours]);

        let theirs = self.receive();
        assert_eq!((theirs.opcode, theirs.tag), (ours.opcode, RELAY_TAG));
        assert_eq!(theirs.payload, message);
        (ours, theirs)
    }

    /// Answers the executor's half of a relay, and checks that the answer comes back on ours.
    #[track_caller]
    pub(crate) fn finish_relay(&mut self, (ours, theirs): &(Frame, Frame), answer: &[u8]) {
        self.send([&theirs.result(answer)]);
        assert_eq!(self.receive(), ours.result(answer));
    }
}
