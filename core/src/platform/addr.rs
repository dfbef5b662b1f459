//! Addresses and spans of addresses.

use core::{fmt, ptr};

/// An address in the executor, which may be another process with another pointer width.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Addr(u64);

impl Addr {
    /// Address zero.
    pub const NULL: Self = Self(0);

    /// The address with this value.
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The address that `pointer` holds.
    pub fn from_ptr<T: ?Sized>(pointer: *const T) -> Self {
        Self(pointer.cast::<u8>().expose_provenance() as u64)
    }

    /// The address as a number.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// Whether this is address zero.
    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The address as a pointer in this process; null if a pointer is too narrow for it.
    pub fn as_ptr<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(usize::try_from(self.0).unwrap_or(0))
    }

    /// The address as a function pointer of type `F`. No bit is changed, so that of a Thumb
    /// function must be odd already.
    ///
    /// # Safety
    ///
    /// A function of type `F` starts there, and stays for as long as it is called.
    pub unsafe fn as_function<F: Copy>(self) -> F {
        const { assert!(size_of::<F>() == size_of::<*const u8>(), "not a function pointer") };
        // SAFETY: the sizes agree, and the caller promises the rest.
        unsafe { core::mem::transmute_copy(&self.as_ptr::<u8>()) }
    }

    /// A pointer to the function whose first byte is here. On 32-bit Arm that is taken to be Thumb
    /// code, which is called at an odd address.
    ///
    /// # Safety
    ///
    /// As for [`as_function`](Self::as_function).
    pub(crate) unsafe fn as_entry<F: Copy>(self) -> F {
        // SAFETY: the caller's promise.
        unsafe { Self(self.0 | u64::from(cfg!(target_arch = "arm"))).as_function() }
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The addresses from a start up to, and not including, an end. It never wraps around.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Span {
    start: Addr,
    len: usize,
}

impl Span {
    /// The `len` bytes from `start`, unless they would wrap around.
    pub const fn new(start: Addr, len: usize) -> Option<Self> {
        match start.0.checked_add(len as u64) {
            Some(_) => Some(Self { start, len }),
            None => None,
        }
    }

    /// The bytes from `start` up to `end`, unless `end` is lower or too far away for a `usize`.
    pub fn between(start: Addr, end: Addr) -> Option<Self> {
        let len = usize::try_from(end.0.checked_sub(start.0)?).ok()?;
        Some(Self { start, len })
    }

    /// Where `bytes` lie.
    pub fn of(bytes: &[u8]) -> Self {
        Self { start: Addr::from_ptr(bytes), len: bytes.len() }
    }

    /// The first address.
    pub const fn start(self) -> Addr {
        self.start
    }

    /// The address after the last.
    pub const fn end(self) -> Addr {
        Addr(self.start.0 + self.len as u64)
    }

    /// The number of bytes.
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether `addr` is one of the bytes.
    pub fn contains(self, addr: Addr) -> bool {
        self.start <= addr && addr < self.end()
    }

    /// Whether all of `other` lies inside. An empty span at either edge does.
    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end() <= self.end()
    }

    /// Whether the two have a byte in common.
    pub fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end().min(other.end())
    }

    /// The first `len` bytes, or all if there are fewer, and the rest.
    pub fn split_at(self, len: usize) -> (Self, Self) {
        let head = Self { start: self.start, len: len.min(self.len) };
        (head, Self { start: head.end(), len: self.len - head.len })
    }

    /// The whole units of `unit` bytes, such as pages, that the span touches.
    pub fn round_out(self, unit: usize) -> Option<Self> {
        let end = self.end().0.checked_next_multiple_of(unit as u64)?;
        Self::between(Addr(self.start.0 - self.start.0 % unit as u64), Addr(end))
    }

    /// The whole units of `unit` bytes that lie inside the span, if there are any.
    pub fn round_in(self, unit: usize) -> Option<Self> {
        let start = self.start.0.checked_next_multiple_of(unit as u64)?;
        let end = self.end().0 - self.end().0 % unit as u64;
        Self::between(Addr(start), Addr(end)).filter(|inside| !inside.is_empty())
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.start, self.end())
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(start: u64, end: u64) -> Span {
        Span::between(Addr(start), Addr(end)).unwrap()
    }

    #[test]
    fn a_span_cannot_wrap_or_run_backwards() {
        assert_eq!(Span::new(Addr(u64::MAX - 1), 1), Some(span(u64::MAX - 1, u64::MAX)));
        assert_eq!(Span::new(Addr(u64::MAX - 1), 2), None);
        assert_eq!(Span::between(Addr(2), Addr(1)), None);
        assert_eq!(span(u64::MAX - 1, u64::MAX).round_out(16), None);
    }

    #[test]
    fn neighbours_and_empty_spans_do_not_overlap() {
        assert!(span(0, 9).overlaps(span(8, 16)));
        assert!(!span(0, 8).overlaps(span(8, 16)));
        assert!(!span(0, 8).overlaps(span(4, 4)));
        assert!(span(0, 8).covers(span(8, 8)));
        assert!(!span(0, 8).covers(span(8, 9)));
    }

    #[test]
    fn rounding_goes_to_whole_units() {
        assert_eq!(span(17, 49).round_out(16), Some(span(16, 64)));
        assert_eq!(span(17, 49).round_in(16), Some(span(32, 48)));
        assert_eq!(span(17, 47).round_in(16), None);
    }
}
