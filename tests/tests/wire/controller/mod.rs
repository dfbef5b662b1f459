//! A controller that is just able enough to put an executor through its paces.

mod channel;
pub(crate) mod frame;
mod inspect;
mod library;
pub(crate) mod requests;
pub(crate) mod sps;
pub(crate) mod unwind;

use std::{
    fs::File,
    io::{BufReader, Write},
    iter,
    net::TcpStream,
    os::fd::{OwnedFd, RawFd},
    process::{Command, Stdio},
};

use jitport_tests::{
    binaries,
    process::{Finished, Process, wait_until},
};
use rustix::io::ioctl_fionread;

pub(crate) use self::{channel::Channel, library::Wrappers};
use self::{
    frame::{CALL, Frame, RESULT, SETUP},
    sps::{Decode, Encode, decode, encode},
};

/// An address at which Linux maps nothing.
pub(crate) const UNMAPPED: u64 = 0x800;

/// What an executor says first.
pub(crate) struct Setup {
    pub(crate) triple: String,
    pub(crate) page_size: u64,
    pub(crate) symbols: Vec<(String, u64)>,
}

/// A running executor, and the controller's ends of its channel.
pub(crate) struct Executor {
    pub(crate) setup: Setup,
    process: Process,
    input: File,
    output: BufReader<File>,
    calls_made: u64,
}

impl Executor {
    /// Starts `jitport-executor` as llvm-jitlink would.
    pub(crate) fn start(channel: Channel) -> Self {
        Self::start_from(Command::new(binaries::executor()), channel)
    }

    /// Starts `command` as llvm-jitlink would.
    pub(crate) fn start_from(command: Command, channel: Channel) -> Self {
        Self::launch(command, channel, |[input, output]| {
            vec![format!("filedescs={input},{output}")]
        })
    }

    /// Starts `command` with `arguments` made from its two descriptors, and reads its Setup.
    pub(crate) fn launch(
        mut command: Command,
        channel: Channel,
        arguments: fn([RawFd; 2]) -> Vec<String>,
    ) -> Self {
        let ends = channel.open(&mut command).expect("a new channel");
        let process = Process::spawn(command.args(arguments(ends.inherited)).stdin(Stdio::null()));
        drop(command);
        Self::attach(process, ends.to_executor, ends.from_executor)
    }

    /// Takes on an executor at the other end of `stream`, and reads its Setup.
    pub(crate) fn over_tcp(process: Process, stream: TcpStream) -> Self {
        stream.set_nodelay(true).expect("a TCP socket");
        let socket = File::from(OwnedFd::from(stream));
        Self::attach(process, socket.try_clone().expect("a new descriptor"), socket)
    }

    fn attach(process: Process, input: File, output: File) -> Self {
        let mut output = BufReader::new(output);
        let first = Frame::read(&mut output).expect("the executor sends Setup");
        assert_eq!((first.opcode, first.sequence, first.tag), (SETUP, 0, 0));
        let (triple, page_size, _bootstrap_map, symbols): (_, _, Vec<(String, Vec<u8>)>, _) =
            decode(&first.payload);
        let setup = Setup { triple, page_size, symbols };
        Self { setup, process, input, output, calls_made: 0 }
    }

    /// The address that Setup gave for `__llvm_orc_NAME`, or for a whole name of another family.
    #[track_caller]
    pub(crate) fn symbol(&self, name: &str) -> u64 {
        let is_whole = name.starts_with("orc_rt_") || name.starts_with("llvm_orc_");
        let name = if is_whole { name.to_owned() } else { format!("__llvm_orc_{name}") };
        let found = self.setup.symbols.iter().find(|(published, _)| *published == name);
        found.unwrap_or_else(|| panic!("Setup lacks {name}")).1
    }

    /// Makes the frame for a call, with a new sequence number. It is not sent.
    pub(crate) fn new_call(&mut self, function: u64, arguments: &[u8]) -> Frame {
        self.calls_made += 1;
        Frame { opcode: CALL, sequence: self.calls_made, tag: function, payload: arguments.into() }
    }

    /// Sends all of `frames` in one write.
    #[track_caller]
    pub(crate) fn send<'a>(&mut self, frames: impl IntoIterator<Item = &'a Frame>) {
        self.send_bytes(&frames.into_iter().map(Frame::to_bytes).collect::<Vec<_>>().concat());
    }

    #[track_caller]
    pub(crate) fn send_bytes(&mut self, bytes: &[u8]) {
        self.input.write_all(bytes).expect("the executor is still reading");
    }

    /// A second handle to the executor's input, for a thread that sends while this one receives.
    pub(crate) fn second_input(&self) -> File {
        self.input.try_clone().expect("a new descriptor")
    }

    #[track_caller]
    pub(crate) fn receive(&mut self) -> Frame {
        Frame::read(&mut self.output).expect("the executor sends a frame")
    }

    /// Receives frames until the executor closes the channel.
    pub(crate) fn receive_to_end(&mut self) -> Vec<Frame> {
        iter::from_fn(|| Frame::read(&mut self.output).ok()).collect()
    }

    /// Waits until the executor has sent something, and leaves it unread.
    pub(crate) fn wait_for_output(&self) {
        wait_until("the executor sends", || ioctl_fionread(self.output.get_ref()).unwrap() > 0);
    }

    /// Receives `count` frames that may come in any order, and sorts them by sequence number.
    pub(crate) fn receive_sorted(&mut self, count: usize) -> Vec<Frame> {
        let mut frames: Vec<_> = (0..count).map(|_| self.receive()).collect();
        frames.sort_by_key(|frame| frame.sequence);
        frames
    }

    /// Calls a wrapper function, and returns the bytes of its result.
    #[track_caller]
    pub(crate) fn call_with_bytes(&mut self, function: u64, arguments: &[u8]) -> Vec<u8> {
        let call = self.new_call(function, arguments);
        self.send([&call]);
        let result = self.receive();
        assert_eq!((result.opcode, result.sequence, result.tag), (RESULT, call.sequence, 0));
        result.payload
    }

    /// Calls the wrapper function that Setup names `__llvm_orc_NAME`.
    #[track_caller]
    pub(crate) fn call<R: Decode>(&mut self, name: &str, arguments: impl Encode) -> R {
        decode(&self.call_with_bytes(self.symbol(name), &encode(arguments)))
    }

    /// Makes a [`call`](Self::call) with each of `arguments`, all in one write.
    pub(crate) fn call_all<R: Decode>(
        &mut self,
        name: &str,
        arguments: impl Iterator<Item = Vec<u8>>,
    ) -> Vec<R> {
        let function = self.symbol(name);
        let calls: Vec<_> = arguments.map(|bytes| self.new_call(function, &bytes)).collect();
        self.send(&calls);
        self.receive_sorted(calls.len()).iter().map(|result| decode(&result.payload)).collect()
    }

    /// Closes the channel without a Hangup, as LLVM 22 does, and waits for the executor to end.
    #[track_caller]
    pub(crate) fn close(self) -> Finished {
        drop((self.input, self.output));
        self.process.finish()
    }

    /// Closes the channel, and asserts that the executor ends well and has had no complaint.
    #[track_caller]
    pub(crate) fn close_cleanly(self) -> Finished {
        let finished = self.close();
        finished.assert_status(0).assert_quiet();
        finished
    }

    /// Waits for the executor to end by itself, while the channel stays open.
    #[track_caller]
    pub(crate) fn wait(self) -> Finished {
        self.process.finish()
    }
}
