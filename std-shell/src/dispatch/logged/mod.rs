//! A transport that prints every message that crosses it, decoded.

mod shapes;

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;

use jitport_core::connection::sps::{self, Status};
use jitport_core::connection::{Deframer, Frame, Limits, Setup};
use jitport_core::internal::Escaped;
use jitport_core::internal::executor::names;
use jitport_core::platform::{Addr, PlatformError};

use super::Transport;
use crate::Os;
use crate::diagnostics::print;
use crate::os::lock;
use shapes::{Blob, action_functions, found_addresses, show, signature, wanted_symbols};

/// Wraps an executor's transport. It learns the names of functions from the Setup and the
/// look-ups that go by.
pub(crate) struct Logged {
    transport: Box<dyn Transport>,
    log: Mutex<Log>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Direction {
    In,
    Out,
}

struct Log {
    streams: [Deframer<Os>; 2],
    names: HashMap<Addr, String>,
    /// The calls that have no result yet, by the direction and sequence number of that result.
    pending: HashMap<(Direction, u64), Pending>,
}

#[derive(Default)]
struct Pending {
    name: String,
    /// The name whose signature it is decoded with. LLVM 23 changed the look-up's, and kept its name.
    form: String,
    /// The symbols that it looks up.
    wanted: Vec<String>,
}

impl Logged {
    pub(crate) fn new(
        transport: Box<dyn Transport>,
        limits: Limits,
    ) -> Result<Self, PlatformError> {
        Ok(Self { transport, log: Mutex::new(Log::new(limits)?) })
    }
}

impl Transport for Logged {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.transport
            .read(buffer)
            .inspect(|&len| lock(&self.log).feed(Direction::In, &buffer[..len], |line| print(line)))
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        lock(&self.log).feed(Direction::Out, bytes, |line| print(line));
        self.transport.write_all(bytes)
    }

    fn interrupt(&self) {
        self.transport.interrupt();
    }
}

impl Log {
    fn new(limits: Limits) -> Result<Self, PlatformError> {
        // The limit is on what comes in.
        let [incoming, outgoing] = [limits, limits.max_frame_size(usize::MAX)]
            .map(|limits| Deframer::new(&Os, 4096, limits));
        Ok(Self { streams: [incoming?, outgoing?], names: HashMap::new(), pending: HashMap::new() })
    }

    /// A broken stream is left for the connection to complain of.
    fn feed(&mut self, direction: Direction, mut bytes: &[u8], mut print: impl FnMut(&str)) {
        while let Ok(frame) = self.streams[direction as usize].next_frame() {
            if let Some(frame) = frame {
                let arrow = if direction == Direction::In { "<-" } else { "->" };
                print(&format!("{arrow} {}", self.describe(direction, &frame)));
                continue;
            }
            let stream = &mut self.streams[direction as usize];
            let len = io::Read::read(&mut bytes, stream.space()).unwrap_or(0);
            if stream.advance(len).is_err() {
                return;
            }
        }
    }

    fn describe(&mut self, direction: Direction, frame: &Frame<Os>) -> String {
        let ([_, opcode, sequence, tag], payload) = (frame.header(), frame.payload());
        match opcode {
            0 => sps::decode(payload).map_or_else(|_| "Setup".into(), |setup| self.learn(setup)),
            1 => format!("Hangup {}", show::<Status<Blob>>(payload)),
            2 => {
                let Pending { name, form, wanted } =
                    self.pending.remove(&(direction, sequence)).unwrap_or_default();
                if tag != 0 {
                    let error = show::<Blob>(payload);
                    return format!("Result #{sequence} {name} out-of-band error {error}");
                }
                for (addr, symbol) in found_addresses(&form, payload).into_iter().zip(wanted) {
                    if !addr.is_null() {
                        self.names.entry(addr).or_insert(symbol);
                    }
                }
                format!("Result #{sequence} {name} {}", signature(&form).1(payload))
            }
            _ => {
                let (call, text) = self.describe_call(direction, Addr::new(tag), payload);
                let back = if direction == Direction::In { Direction::Out } else { Direction::In };
                self.pending.insert((back, sequence), call);
                format!("Call #{sequence} {text}")
            }
        }
    }

    fn describe_call(&self, direction: Direction, tag: Addr, args: &[u8]) -> (Pending, String) {
        let name = if direction == Direction::In { self.name_of(tag) } else { tag.to_string() };
        let first = sps::decode(args).map(|first| self.name_of(first)).unwrap_or_default();
        let is_23 = name == names::RESOLVE[0] && names::DYLIB_INSTANCE.contains(&&*first);
        let form = if is_23 { names::RESOLVE[1].to_owned() } else { name.clone() };

        let mut text = format!("{name} {}", signature(&form).0(args));
        for function in action_functions(&form, args).into_iter().filter(|it| !it.is_null()) {
            if let Some(name) = self.names.get(&function) {
                text += &format!("; {function} is {name}");
            }
        }
        (Pending { wanted: wanted_symbols(&form, args), name, form }, text)
    }

    fn name_of(&self, addr: Addr) -> String {
        self.names.get(&addr).cloned().unwrap_or_else(|| addr.to_string())
    }

    fn learn(&mut self, setup: Setup<'_>) -> String {
        let triple = Escaped(setup.triple.as_bytes());
        let (page_size, count) = (setup.page_size, setup.symbols.len());
        for (name, addr) in setup.symbols {
            self.names.entry(addr).or_insert_with(|| Escaped(name).to_string());
        }
        format!("Setup {triple}, pages of {page_size} bytes, {count} symbols")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::{plausible_sps, seeded};

    /// Between them, these have every shape of arguments and results.
    fn functions() -> Vec<String> {
        let plain =
            [names::RESERVE, names::INITIALIZE, names::RELEASE, names::OPEN, names::RESOLVE];
        let others = [names::FINALIZE, names::LOOKUP, "_Reserve", "_Initialize", "GDB", "unknown"];
        let renamed = [names::WRITE_BUFFERS, names::READ_BUFFERS, names::RUN_AS_MAIN];
        let all = plain.into_iter().flatten().chain(others).chain(renamed.map(|it| it.released));
        all.map(String::from).collect()
    }

    fn lines(messages: &[(Direction, Vec<u8>)], piece: usize) -> Vec<String> {
        let mut log = Log::new(Limits::new()).unwrap();
        log.names = (1..).map(Addr::new).zip(functions()).collect();
        let mut lines = Vec::new();
        for (direction, bytes) in messages {
            for piece in bytes.chunks(piece) {
                log.feed(*direction, piece, |line| lines.push(line.to_owned()));
            }
        }
        lines
    }

    fn frame(opcode: u64, tag: u64, payload: &[u8]) -> Vec<u8> {
        let header = [32 + payload.len() as u64, opcode, 0, tag].map(u64::to_le_bytes);
        [header.as_flattened(), payload].concat()
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn each_message_is_one_plain_line_however_it_is_cut(
            function in 1..=functions().len() as u64,
            (args, result, other) in (plausible_sps(), plausible_sps(), plausible_sps()),
            (kind, other_opcode, piece) in (0..2u64, 0..4u64, 1..40usize),
        ) {
            let messages = [
                (Direction::In, frame(3, function, &args)),
                (Direction::Out, frame(2, kind, &result)),
                (Direction::Out, frame(other_opcode, 0, &other)),
            ];
            let whole = lines(&messages, usize::MAX);
            prop_assert_eq!(whole.len(), messages.len());
            prop_assert!(!whole.concat().contains(char::is_control), "{whole:?}");
            prop_assert!(whole[1].contains(&functions()[function as usize - 1]));
            prop_assert_eq!(lines(&messages, piece), whole);
        }
    }
}
