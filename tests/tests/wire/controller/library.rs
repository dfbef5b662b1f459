//! The functions of `programs/wrappers.c` and `programs/habits.cpp`, loaded into an executor.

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

/// The addresses of more functions, and of the variables that some read.
pub(crate) struct Habits {
    pub(crate) print_with_printf: u64,
    pub(crate) print_with_cout: u64,
    pub(crate) read_stdin: u64,
    pub(crate) write_to_broken_pipe: u64,
    pub(crate) linger_at_exit: u64,
    pub(crate) argument: u64,
    pub(crate) start_threads_with_argument: u64,
    pub(crate) catch_through_argument: u64,
    pub(crate) pending_call: u64,
    pub(crate) make_pending_call: u64,
    pub(crate) use_up_mappings: u64,
    pub(crate) give_mappings_back: u64,
}

impl Executor {
    pub(crate) fn load_habits(&mut self) -> Result<Habits, Missing> {
        let workshop = Workshop::new();
        let library = self.open(workshop.shared_library("habits.cpp")?.to_str().unwrap()).unwrap();
        let mut find = |name| self.address_of(library, name);
        Ok(Habits {
            print_with_printf: find("print_with_printf"),
            print_with_cout: find("print_with_cout"),
            read_stdin: find("read_stdin"),
            write_to_broken_pipe: find("write_to_broken_pipe"),
            linger_at_exit: find("linger_at_exit"),
            argument: find("argument"),
            start_threads_with_argument: find("start_threads_with_argument"),
            catch_through_argument: find("catch_through_argument"),
            pending_call: find("pending_call"),
            make_pending_call: find("make_pending_call"),
            use_up_mappings: find("use_up_mappings"),
            give_mappings_back: find("give_mappings_back"),
        })
    }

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
