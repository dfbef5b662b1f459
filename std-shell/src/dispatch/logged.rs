//! A transport that prints every message that crosses it, decoded.

use std::collections::HashMap;
use std::fmt::{self, Debug};
use std::io::{self, Write};
use std::sync::Mutex;

use jitport_core::Escaped;
use jitport_core::connection::sps::{self, Decode, DecodeError, Expected, Seq, Status};
use jitport_core::connection::{Deframer, Frame, Limits, Setup};
use jitport_core::platform::{Addr, PlatformError, Span};

use super::{Transport, lock};
use crate::Os;

/// Wraps an executor's transport. It learns the names of functions from the Setup that goes by.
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
    /// The function of each call that has no result yet, by the way that its result will go.
    pending: HashMap<(Direction, u64), String>,
}

impl Logged {
    pub(crate) fn new(
        transport: Box<dyn Transport>,
        limits: Limits,
    ) -> Result<Self, PlatformError> {
        let streams = [Deframer::new(&Os, 4096, limits)?, Deframer::new(&Os, 4096, limits)?];
        let log = Log { streams, names: HashMap::new(), pending: HashMap::new() };
        Ok(Self { transport, log: Mutex::new(log) })
    }
}

impl Transport for Logged {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.transport
            .read(buffer)
            .inspect(|&len| lock(&self.log).feed(Direction::In, &buffer[..len]))
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        lock(&self.log).feed(Direction::Out, bytes);
        self.transport.write_all(bytes)
    }

    fn interrupt(&self) {
        self.transport.interrupt();
    }
}

impl Log {
    /// A broken stream is left for the connection to complain of.
    fn feed(&mut self, direction: Direction, mut bytes: &[u8]) {
        while let Ok(frame) = self.streams[direction as usize].next_frame() {
            if let Some(frame) = frame {
                let arrow = if direction == Direction::In { "<-" } else { "->" };
                let line = format!("jitport: {arrow} {}\n", self.describe(direction, &frame));
                let _ = io::stderr().write_all(line.as_bytes());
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
                let name = self.pending.remove(&(direction, sequence)).unwrap_or_default();
                let value = match tag {
                    0 => signature(&name).1(payload),
                    _ => format!("out-of-band error {}", show::<Blob>(payload)),
                };
                format!("Result #{sequence} {name} {value}")
            }
            _ => {
                let (function, back) = match direction {
                    Direction::In => (self.names.get(&Addr::new(tag)), Direction::Out),
                    Direction::Out => (None, Direction::In),
                };
                let name = function.cloned().unwrap_or_else(|| Addr::new(tag).to_string());
                let line = format!("Call #{sequence} {name} {}", signature(&name).0(payload));
                self.pending.insert((back, sequence), name);
                line
            }
        }
    }

    fn learn(&mut self, setup: Setup<'_>) -> String {
        let (triple, page_size, count) = (setup.triple, setup.page_size, setup.symbols.len());
        for (name, addr) in setup.symbols {
            self.names.entry(addr).or_insert_with(|| Escaped(name).to_string());
        }
        format!("Setup {triple}, pages of {page_size} bytes, {count} symbols")
    }
}

/// Bytes, shown as text if they are, and otherwise only by their first few.
struct Blob<'a>(&'a [u8]);

impl<'a> Decode<'a> for Blob<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Decode::decode(input).map(Self)
    }
}

impl Debug for Blob<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match str::from_utf8(self.0) {
            Ok(text) if text.len() <= 1024 && !text.contains('\0') => text.fmt(f),
            _ => {
                write!(f, "<{} bytes:", self.0.len())?;
                self.0.iter().take(16).try_for_each(|byte| write!(f, " {byte:02x}"))?;
                f.write_str(if self.0.len() > 16 { " ...>" } else { ">" })
            }
        }
    }
}

fn show<'a, T: Decode<'a> + Debug>(bytes: &'a [u8]) -> String {
    sps::decode::<T>(bytes).map_or_else(|_| opaque(bytes), |value| format!("{value:?}"))
}

fn opaque(bytes: &[u8]) -> String {
    format!("{:?}", Blob(bytes))
}

type Show = fn(&[u8]) -> String;

/// How to show the arguments and the result of the function of this name.
fn signature(name: &str) -> (Show, Show) {
    type Actions<'a> = Seq<'a, ((Addr, Blob<'a>), (Addr, Blob<'a>))>;
    type Request<'a> = (Addr, Seq<'a, (u8, Addr, u64, Blob<'a>)>, Actions<'a>);
    type Names<'a> = Seq<'a, (Blob<'a>, bool)>;
    type Or<'a, T> = Expected<T, Blob<'a>>;
    macro_rules! first_named {
        ($($($part:literal)|+ => $args:ty, $result:ty;)*) => {
            $(if [$($part),+].iter().any(|part| name.contains(part)) {
                return (|bytes| show::<$args>(bytes), |bytes| show::<$result>(bytes));
            })*
        };
    }
    first_named! {
        "_reserve" => (Addr, u64), Or<Addr>;
        "_Reserve" => (Addr, u64), Or<(Addr, Blob)>;
        "_initialize" => Request, Or<Addr>;
        "_finalize" => Request, Status<Blob>;
        "_Initialize" => (Addr, Addr, Seq<(u8, Addr, u64)>, Actions), Or<Addr>;
        "einitialize" | "elease" | "_deallocate" => (Addr, Seq<Addr>), Status<Blob>;
        "Manager_open" | "Manager_load" => (Addr, Blob, u64), Or<Addr>;
        "_lookup_wrapper" => (Addr, Addr, Names), Or<Seq<(Addr, u16)>>;
        "_resolve_wrapper" => (Addr, Names), Or<Seq<Option<(Addr, u16)>>>;
        "Manager_lookup" => (Addr, Addr, Names), Or<Seq<Option<Addr>>>;
        "write_uint8s" => Seq<(Addr, u8)>, ();
        "write_uint16s" => Seq<(Addr, u16)>, ();
        "write_uint32s" => Seq<(Addr, u32)>, ();
        "write_uint64s" | "write_pointers" => Seq<(Addr, Addr)>, ();
        "write_buffers" => Seq<(Addr, Blob)>, ();
        "read_uint8s" => Seq<Addr>, Seq<u8>;
        "read_uint16s" => Seq<Addr>, Seq<u16>;
        "read_uint32s" => Seq<Addr>, Seq<u32>;
        "read_uint64s" | "read_pointers" => Seq<Addr>, Seq<Addr>;
        "read_buffers" => Seq<Span>, Seq<Blob>;
        "read_strings" => Seq<Addr>, Seq<Blob>;
        "run_as_main" | "call_main" => (Addr, Seq<Blob>), i64;
        "run_as_void" | "call_int32_void" => Addr, i32;
        "run_as_int" | "call_int32_int32" => (Addr, i32), i32;
        "call_void_void" => Addr, ();
        "EHFrame" | "GDB" => Span, Status<Blob>;
    }
    (opaque, opaque)
}
