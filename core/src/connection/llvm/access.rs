//! Reading and writing the executor's memory.
//!
//! The platform is asked about every address first, so that a wrong one is an error where LLVM's
//! executor would crash, and a batch of writes happens whole or not at all.

use core::{iter, slice};

use super::{Function, Launch, names};
use crate::connection::sps::{self, Decode, DecodeError, Encode, Seq, SeqOf};
use crate::connection::{Call, Failure, PublishError, Publisher, Reply, Service};
use crate::platform::{Access, Addr, Platform, Span};
use crate::{Bytes, Text};

/// The service through which a controller reads and writes memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryAccess(pub Launch);

impl<P: Platform> Service<P> for MemoryAccess {
    fn publish(&self, to: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>> {
        let functions: [(_, Function<P>); 13] = [
            (names::WRITE_UINT8S, write_words::<u8, P>),
            (names::WRITE_UINT16S, write_words::<u16, P>),
            (names::WRITE_UINT32S, write_words::<u32, P>),
            (names::WRITE_UINT64S, write_words::<u64, P>),
            (names::WRITE_POINTERS, write_words::<Pointer, P>),
            (names::WRITE_BUFFERS, write_buffers),
            (names::READ_UINT8S, read_words::<u8, P>),
            (names::READ_UINT16S, read_words::<u16, P>),
            (names::READ_UINT32S, read_words::<u32, P>),
            (names::READ_UINT64S, read_words::<u64, P>),
            (names::READ_POINTERS, read_words::<Pointer, P>),
            (names::READ_BUFFERS, read_buffers),
            (names::READ_STRINGS, read_strings),
        ];
        self.0.publish(to, &functions)
    }
}

/// An integer: every pattern of bits is one.
trait Word: Copy + Encode + for<'a> Decode<'a> {}

impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}
impl Word for Pointer {}

/// As wide as a pointer in memory, and 64 bits on the wire.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Pointer(usize);

impl Encode for Pointer {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.0 as u64).encode(put);
    }
}

impl Decode<'_> for Pointer {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        let wide = DecodeError::Invalid("a pointer too wide for this executor");
        u64::decode(input)?.try_into().map(Self).map_err(|_| wide)
    }
}

/// Fails at the first place, an address and a length, that the platform forbids.
fn check<P: Platform>(
    call: &Call<'_, P>,
    access: Access,
    places: &mut dyn Iterator<Item = (Addr, usize)>,
) -> Result<(), Failure<P>> {
    let platform = call.platform();
    // Batches tend to stay on one page, which need not be asked about again.
    let mut permitted = Span::default();
    for (start, len) in places.filter(|&(_, len)| len > 0) {
        match Span::new(start, len).and_then(|span| span.round_out(platform.page_size())) {
            Some(pages) if permitted.covers(pages) => {}
            Some(pages) if platform.permits(pages, access) => permitted = pages,
            _ if access == Access::READ => {
                return Err(call.failure(format_args!("cannot read {len} bytes at {start}")));
            }
            _ => {
                let text = Text::new(platform, format_args!("cannot write {len} bytes at {start}"));
                return Err(Failure::OfVoidFunction(text));
            }
        }
    }
    Ok(())
}

fn write_words<W: Word, P: Platform>(call: Call<'_, P>) -> Reply<P> {
    let writes: Seq<(Addr, W)> = call.args()?;
    check(&call, Access::WRITE, &mut writes.clone().map(|(addr, _)| (addr, size_of::<W>())))?;
    for (addr, word) in writes {
        let place = addr.as_ptr::<W>();
        // SAFETY: the place is writable, and the controller answers for what is there. An aligned
        // word takes one store, since other threads may be jumping through it.
        unsafe {
            if place.is_aligned() {
                place.write_volatile(word)
            } else {
                place.write_unaligned(word)
            }
        }
    }
    call.reply(())
}

fn write_buffers<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    let writes: Seq<(Addr, &[u8])> = call.args()?;
    check(&call, Access::WRITE, &mut writes.clone().map(|(addr, bytes)| (addr, bytes.len())))?;
    for (addr, bytes) in writes {
        // SAFETY: the place is writable, and the controller answers for what is there.
        unsafe { addr.as_ptr::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
    }
    call.reply(())
}

fn read_words<W: Word, P: Platform>(call: Call<'_, P>) -> Reply<P> {
    let places: Seq<Addr> = call.args()?;
    check(&call, Access::READ, &mut places.clone().map(|addr| (addr, size_of::<W>())))?;
    // SAFETY: each place is readable, and any bits are a `W`.
    call.reply(SeqOf(places.map(|addr| unsafe { addr.as_ptr::<W>().read_unaligned() })))
}

/// # Safety
///
/// `span` is readable, and stays so for `'a`.
unsafe fn bytes_at<'a>(span: Span) -> &'a [u8] {
    if span.is_empty() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(span.start().as_ptr(), span.len()) }
}

fn read_buffers<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    let spans: Seq<Span> = call.args()?;
    check(&call, Access::READ, &mut spans.clone().map(|span| (span.start(), span.len())))?;
    // SAFETY: each span is readable, and the controller answers for keeping it so.
    call.reply(SeqOf(spans.map(|span| unsafe { bytes_at(span) })))
}

fn read_strings<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    let starts: Seq<Addr> = call.args()?;
    let mut reply: Bytes<P> = call.reply(starts.len() as u64)?;
    for start in starts {
        sps::append(&mut reply, &c_string_at(&call, start)?)?;
    }
    Ok(reply)
}

/// The bytes before the first zero, checking each page as the search enters it.
fn c_string_at<'a, P: Platform>(call: &Call<'a, P>, start: Addr) -> Result<&'a [u8], Failure<P>> {
    let page_size = call.platform().page_size() as u64;
    let mut end = start;
    loop {
        if end == start || end.get().is_multiple_of(page_size) {
            check(call, Access::READ, &mut iter::once((end, 1)))?;
        }
        // SAFETY: every page from `start` to `end` was found readable.
        unsafe {
            if end.as_ptr::<u8>().read() == 0 {
                return Ok(bytes_at(Span::between(start, end).unwrap_or_default()));
            }
        }
        end = Addr::new(end.get() + 1);
    }
}
