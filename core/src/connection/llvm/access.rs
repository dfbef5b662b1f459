//! Reading and writing the executor's memory.
//!
//! The platform is asked about every address first, so that a wrong one is an error where LLVM's
//! executor would crash, and a batch of writes happens whole or not at all.
//!
//! An address to call is only checked for being readable.

use core::sync::atomic::{self, Ordering::Relaxed};
use core::{iter, slice};

use super::{Function, Launch, names, void_function};
use crate::Bytes;
use crate::connection::sps::{self, DecodeError, Raw, Seq, SeqOf};
use crate::connection::{Call, PublishError, Publisher, Reply, ReplyError, Service};
use crate::platform::{Access, Addr, Platform, Span};

/// The service through which a controller reads and writes memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryAccess(pub Launch);

impl<P: Platform> Service<P> for MemoryAccess {
    fn publish(&self, to: &mut Publisher<'_, Self, P>) -> Result<(), PublishError<P>> {
        let functions: &[(_, Function<P>)] = const {
            &[
                (names::WRITE_UINT8S, |call| write_words(call, Word::U8)),
                (names::WRITE_UINT16S, |call| write_words(call, Word::U16)),
                (names::WRITE_UINT32S, |call| write_words(call, Word::U32)),
                (names::WRITE_UINT64S, |call| write_words(call, Word::U64)),
                (names::WRITE_POINTERS, |call| write_words(call, Word::POINTER)),
                (names::WRITE_BUFFERS, write_buffers),
                (names::READ_UINT8S, |call| read_words(call, Word::U8)),
                (names::READ_UINT16S, |call| read_words(call, Word::U16)),
                (names::READ_UINT32S, |call| read_words(call, Word::U32)),
                (names::READ_UINT64S, |call| read_words(call, Word::U64)),
                (names::READ_POINTERS, |call| read_words(call, Word::POINTER)),
                (names::READ_BUFFERS, read_buffers),
                (names::READ_STRINGS, read_strings),
            ]
        };
        self.0.publish(to, functions)
    }
}

/// The lengths of an integer in bytes. They are values and not a type parameter, so that one copy
/// of the code serves every width.
#[derive(Clone, Copy)]
struct Word {
    in_memory: usize,
    on_wire: usize,
}

impl Word {
    const U8: Self = Self { in_memory: 1, on_wire: 1 };
    const U16: Self = Self { in_memory: 2, on_wire: 2 };
    const U32: Self = Self { in_memory: 4, on_wire: 4 };
    const U64: Self = Self { in_memory: 8, on_wire: 8 };
    const POINTER: Self = Self { in_memory: size_of::<usize>(), on_wire: 8 };

    /// The addresses and values of a `Seq<(Addr, word)>`.
    fn writes(
        self,
        (count, Raw(items)): (u64, Raw<'_>),
    ) -> Result<impl Iterator<Item = (Addr, u64)> + Clone, DecodeError> {
        let number =
            |bytes: &[u8]| bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
        let items = items.chunks_exact(size_of::<Addr>() + self.on_wire);
        let count = usize::try_from(count).ok().filter(|&count| count <= items.len());
        let writes = items.take(count.ok_or(DecodeError::Truncated)?).map(move |item| {
            let (addr, value) = item.split_at(size_of::<Addr>());
            (Addr::new(number(addr)), number(value))
        });
        let is_too_wide = |(_, value)| usize::try_from(value).is_err();
        if self.in_memory < self.on_wire && writes.clone().any(is_too_wide) {
            return Err(DecodeError::Invalid("a pointer too wide for this executor"));
        }
        Ok(writes)
    }

    /// # Safety
    ///
    /// The word at `addr` is readable.
    unsafe fn load(self, addr: Addr) -> u64 {
        // SAFETY: the caller's promise, and any bits are an integer.
        unsafe {
            match self.in_memory {
                1 => addr.as_ptr::<u8>().read().into(),
                2 => addr.as_ptr::<u16>().read_unaligned().into(),
                4 => addr.as_ptr::<u32>().read_unaligned().into(),
                _ => addr.as_ptr::<u64>().read_unaligned(),
            }
        }
    }

    /// # Safety
    ///
    /// The word at `addr` is the caller's to write.
    unsafe fn store(self, addr: Addr, value: u64) {
        /// An aligned word takes an atomic store, since other threads may be jumping through it.
        /// And threads that race to call a lazy function each make the controller write its pointer.
        macro_rules! store {
            ($atomic:ty, $word:expr) => {
                match addr.as_ptr::<$atomic>() {
                    place if place.is_aligned() => (*place).store($word, Relaxed),
                    place => place.write_unaligned(<$atomic>::new($word)),
                }
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.in_memory {
                1 => store!(atomic::AtomicU8, value as u8),
                2 => store!(atomic::AtomicU16, value as u16),
                4 => store!(atomic::AtomicU32, value as u32),
                #[cfg(target_has_atomic = "64")]
                _ => store!(atomic::AtomicU64, value),
                #[cfg(not(target_has_atomic = "64"))]
                _ => addr.as_ptr::<u64>().write_unaligned(value),
            }
        }
    }
}

/// Fails at the first place, an address and a length, that the platform forbids.
fn check<P: Platform>(
    call: &Call<'_, P>,
    access: Access,
    places: &mut dyn Iterator<Item = (Addr, usize)>,
) -> Result<(), ReplyError<P>> {
    let platform = call.platform();
    // Batches tend to stay on one page, which need not be asked about again.
    let mut permitted = Span::default();
    for (start, len) in places.filter(|&(_, len)| len > 0) {
        match Span::new(start, len).and_then(|span| span.round_out(platform.page_size())) {
            Some(pages) if permitted.covers(pages) => {}
            Some(pages) if platform.permits(pages, access) => permitted = pages,
            _ => {
                let (verb, able) = if access == Access::READ {
                    ("read", "readable")
                } else {
                    ("write", "writable")
                };
                return Err(
                    call.error(format_args!("cannot {verb} {len} bytes at {start}: not {able}"))
                );
            }
        }
    }
    Ok(())
}

fn write_words<P: Platform>(call: Call<'_, P>, word: Word) -> Reply<P> {
    void_function(&call, &|| {
        let writes = word.writes(call.leading_args()?)?;
        check(&call, Access::WRITE, &mut writes.clone().map(|(addr, _)| (addr, word.in_memory)))?;
        // SAFETY: each place is writable, and the controller answers for what is there.
        writes.for_each(|(addr, value)| unsafe { word.store(addr, value) });
        Ok(())
    })
}

fn write_buffers<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    void_function(&call, &|| {
        let writes: Seq<(Addr, &[u8])> = call.leading_args()?;
        check(&call, Access::WRITE, &mut writes.clone().map(|(addr, bytes)| (addr, bytes.len())))?;
        for (addr, bytes) in writes {
            // SAFETY: the place is writable, and the controller answers for what is there.
            unsafe { addr.as_ptr::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
        }
        Ok(())
    })
}

fn read_words<P: Platform>(call: Call<'_, P>, word: Word) -> Reply<P> {
    let places: Seq<Addr> = call.leading_args()?;
    check(&call, Access::READ, &mut places.clone().map(|addr| (addr, word.in_memory)))?;
    let mut reply = call.reply(places.len() as u64)?;
    for addr in places {
        // SAFETY: each place is readable.
        reply.extend_from_slice(&unsafe { word.load(addr) }.to_le_bytes()[..word.on_wire])?;
    }
    Ok(reply)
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
    let spans: Seq<Span> = call.leading_args()?;
    check(&call, Access::READ, &mut spans.clone().map(|span| (span.start(), span.len())))?;
    // SAFETY: each span is readable, and the controller answers for keeping it so.
    call.reply(SeqOf(spans.map(|span| unsafe { bytes_at(span) })))
}

fn read_strings<P: Platform>(call: Call<'_, P>) -> Reply<P> {
    let starts: Seq<Addr> = call.leading_args()?;
    let mut reply: Bytes<P> = call.reply(starts.len() as u64)?;
    for start in starts {
        sps::append(&mut reply, &c_string_at(&call, start)?)?;
    }
    Ok(reply)
}

/// The bytes before the first zero, checking each page as the search enters it.
fn c_string_at<'a, P: Platform>(
    call: &Call<'a, P>,
    start: Addr,
) -> Result<&'a [u8], ReplyError<P>> {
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
