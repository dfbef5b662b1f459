//! The functions of the service, and their messages.

use jitport_core::connection::sps::{Decode, DecodeError, Encode};
use jitport_core::internal::Raw;
use jitport_core::platform::Addr;

use crate::Report;

/// Each is followed by its SPS arguments and result.
pub(crate) mod names {
    /// `[(section: u8, len: u64, align: u64)] -> Expected<[Addr]>`: all the blocks, or none. A
    /// section is an index into [`SECTIONS`](super::SECTIONS).
    pub(crate) const ALLOCATE: &str = "jitport_heap_allocate";
    /// `[(Addr, len: u64, bytes, traps: [u32])] -> Status`: cuts allocated blocks to their lengths,
    /// and fills them. `traps` are the ascending offsets at which code may fault.
    pub(crate) const PUBLISH: &str = "jitport_heap_publish";
    /// `[Addr] -> Status`: frees blocks, published or not.
    pub(crate) const FREE: &str = "jitport_heap_free";
    /// [`Request`](super::Request) `->` [`Outcome`](super::Outcome).
    pub(crate) const CALL: &str = "jitport_call";
    /// `(id: u64, Cause)`: stops the call, if it is running.
    pub(crate) const STOP: &str = "jitport_stop";
    /// Not for the controller, but the C function by which compiled code calls it.
    pub(crate) const CALL_HOST: &str = "jitport_call_host";
    /// `(path, identity) -> Expected<Addr>`: the load bias of the program or of a library.
    pub(crate) const LOCATE: &str = "jitport_locate";
    /// `[Span] -> [Span]`: makes addresses fault for good, and answers with those that it could.
    pub(crate) const KEEP_VACANT: &str = "jitport_keep_vacant";
    /// `(descriptor: i32, inode: u64) -> bool`: takes over the inherited socket that carries files.
    pub(crate) const ADOPT: &str = "jitport_adopt_socket";
    /// `(inode: u64, len: u64, is_writable: bool) -> Expected<Addr>`: maps a file that was sent.
    pub(crate) const MAP: &str = "jitport_map";
    /// `Span -> Status`.
    pub(crate) const UNMAP: &str = "jitport_unmap";
}

/// The heap's sections, by their numbers on the wire.
pub(crate) const SECTIONS: [crate::heap::Section; 3] = {
    use crate::heap::Section::{Code, ReadOnly, Writable};
    [Code, ReadOnly, Writable]
};

/// The most bytes that the heap spans.
pub const HEAP_SIZE: usize = 1 << 30;

/// The length of the block for `len` bytes of code. The code is followed by the offsets of its traps
/// and then their count, each a `u32`, where a signal handler finds them and no code can change them.
pub(crate) fn len_with_traps(len: usize, traps: usize) -> usize {
    (len.saturating_add(3) & !3).saturating_add(traps.saturating_add(1).saturating_mul(4))
}

/// A call of compiled code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request<'a> {
    /// Names the call in a [`STOP`](names::STOP), and in a crash report.
    pub(crate) id: u64,
    /// A `void (void *function, const void *args, void *results)` on the heap.
    pub(crate) trampoline: Addr,
    pub(crate) function: Addr,
    pub(crate) results_len: u32,
    /// The rest of the message.
    pub(crate) args: &'a [u8],
}

impl Encode for Request<'_> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.id, self.trampoline, self.function, self.results_len, Raw(self.args)).encode(put);
    }
}

impl<'a> Decode<'a> for Request<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let (id, trampoline, function, results_len, Raw(args)) = Decode::decode(input)?;
        Ok(Self { id, trampoline, function, results_len, args })
    }
}

/// How a call ended, in an executor that carries on.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome<'a> {
    /// With its results. They have no length in front, so that one value fits in a ring's cache line.
    Returned(&'a [u8]),
    /// With the answer of the callback that had no results, if that is why.
    Stopped(Box<Report>, Option<Vec<u8>>),
    /// It could not be started.
    Refused(String),
}

/// The most bytes of an outcome without results. A report takes several times its length in memory.
pub(crate) const MAX_FAILURE_LEN: usize = 1 << 20;

impl Encode for Outcome<'_> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        match self {
            Self::Returned(results) => (0u8, Raw(results)).encode(put),
            Self::Stopped(report, answer) => (1u8, &**report, answer).encode(put),
            Self::Refused(reason) => (2u8, reason).encode(put),
        }
    }
}

impl<'a> Decode<'a> for Outcome<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        match u8::decode(input)? {
            0 => Ok(Self::Returned(Raw::decode(input)?.0)),
            _ if input.len() > MAX_FAILURE_LEN => Err(DecodeError::Invalid("too long a failure")),
            1 => Ok(Self::Stopped(Box::new(Report::decode(input)?), Decode::decode(input)?)),
            2 => String::decode(input).map(Self::Refused),
            _ => Err(DecodeError::Invalid("an unknown outcome")),
        }
    }
}

#[cfg(test)]
mod tests {
    use jitport_core::connection::sps::{decode_exact, encode};
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;
    use crate::{Cause, Os, StackFrame};

    fn failures() -> impl Strategy<Value = Outcome<'static>> {
        let stopped = any::<(Vec<u64>, Option<Vec<u8>>, bool)>().prop_map(|(stack, answer, is)| {
            let cause = if is { Cause::Cancelled } else { Cause::signal(4, Some(Addr::new(8))) };
            let frames = stack.into_iter().take(3).map(|at| StackFrame::at(Addr::new(at), None));
            Outcome::Stopped(Box::new(Report::new(cause, frames.collect())), answer)
        });
        prop_oneof![stopped, any::<String>().prop_map(Outcome::Refused)]
    }

    /// `bytes` with some of them replaced, and perhaps cut short.
    fn damaged(bytes: &[u8], edits: &[(usize, u8)], keep: Option<usize>) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        let len = bytes.len();
        edits.iter().for_each(|&(at, byte)| bytes[at % len] = byte);
        bytes.truncate(keep.map_or(len, |keep| keep % len));
        bytes
    }

    proptest! {
        #![proptest_config(seeded(1024))]

        #[test]
        fn an_outcome_comes_back_and_a_damaged_one_is_refused_or_whole(
            results in any::<Vec<u8>>(),
            failure in prop::option::of(failures()),
            edits in prop::collection::vec(any::<(usize, u8)>(), 0..4),
            keep in any::<Option<usize>>(),
        ) {
            let outcome = failure.unwrap_or(Outcome::Returned(&results));
            let bytes = encode(&Os, &outcome).unwrap();
            prop_assert_eq!(decode_exact(&bytes), Ok(outcome));
            let bytes = damaged(&bytes, &edits, keep);
            if let Ok(other) = decode_exact::<Outcome>(&bytes) {
                let again = encode(&Os, &other).unwrap();
                prop_assert_eq!(decode_exact(&again), Ok(other));
            }
        }

        #[test]
        fn a_request_is_read_from_exactly_its_own_bytes(
            (id, at, results_len, args) in any::<(u64, u64, u32, Vec<u8>)>(),
            edits in prop::collection::vec(any::<(usize, u8)>(), 0..4),
            keep in any::<Option<usize>>(),
        ) {
            let (trampoline, function) = (Addr::new(at), Addr::new(!at));
            let request = Request { id, trampoline, function, results_len, args: &args };
            let bytes = encode(&Os, &request).unwrap();
            prop_assert_eq!(decode_exact(&bytes), Ok(request));
            let bytes = damaged(&bytes, &edits, keep);
            if let Ok(other) = decode_exact::<Request>(&bytes) {
                prop_assert_eq!(&*encode(&Os, &other).unwrap(), &*bytes);
            }
        }
    }

    #[test]
    fn a_huge_report_is_not_decoded() {
        let report =
            Report::new(Cause::Cancelled, vec![StackFrame::default(); MAX_FAILURE_LEN / 8]);
        let bytes = encode(&Os, &Outcome::Stopped(Box::new(report), None)).unwrap();
        assert!(decode_exact::<Outcome>(&bytes).is_err());
    }
}
