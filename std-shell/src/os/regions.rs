//! Checking a span on hosts that describe their memory a region at a time.

use std::iter;

use jitport_core::platform::{Addr, Span};

/// Whether fit regions cover `span`. `end_of_fit` gives the end of the one at an address, if any.
pub(super) fn cover(span: Span, end_of_fit: impl Fn(Addr) -> Option<Addr>) -> bool {
    let next = |&addr: &Addr| (addr < span.end()).then(|| end_of_fit(addr))?;
    iter::successors(Some(span.start()), next).any(|addr| addr >= span.end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_is_covered_unless_it_touches_a_gap() {
        // Regions of 10 bytes, with a gap from 30 to 40.
        let end_of_fit = |addr: Addr| {
            let region = addr.get() / 10;
            (region != 3).then(|| Addr::new(region * 10 + 10))
        };
        let covered = |start, len| cover(Span::new(Addr::new(start), len).unwrap(), end_of_fit);
        assert!(covered(5, 25) && covered(40, 100) && covered(35, 0));
        assert!(!covered(5, 26) && !covered(39, 2) && !covered(0, 100));
    }
}
