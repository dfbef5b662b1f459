//! A slab map's requests in SPS.

use crate::connection::sps::{Decode, DecodeError, Encode};
use crate::memory::slab::{Action, ActionPair, Lifetime, Segment};
use crate::platform::{Access, Addr, Span};

/// The bit of an `AllocGroup` beside those of its access.
const FINALIZE_ONLY: u8 = 8;

/// A segment of the shared-memory mapper, which has no content on the wire.
pub(super) struct InPlace(pub(super) Segment<'static>);

impl Decode<'_> for InPlace {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        let (group, start, len): (u8, Addr, u64) = Decode::decode(input)?;
        // A segment that wraps around is cut at the top, where the slab map will refuse it.
        let len = usize::try_from(len.min(u64::MAX - start.get())).unwrap_or(usize::MAX);
        let span = Span::new(start, len).unwrap_or_default();
        let access = Access::from_bits(group & !FINALIZE_ONLY);
        let access = access.ok_or(DecodeError::Invalid("a segment with unknown flags"))?;
        let lifetime =
            if group & FINALIZE_ONLY == 0 { Lifetime::Standard } else { Lifetime::FinalizeOnly };
        Ok(Self(Segment::in_place(span, access).with_lifetime(lifetime)))
    }
}

impl<'a> Decode<'a> for Segment<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let (InPlace(segment), content) = Decode::decode(input)?;
        Ok(Self { content: Some(content), ..segment })
    }
}

/// A segment that is in place has no content on the wire, as the shared-memory mapper expects.
impl Encode for Segment<'_> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        let lifetime = if self.lifetime == Lifetime::FinalizeOnly { FINALIZE_ONLY } else { 0 };
        (self.access.bits() | lifetime, self.span.start(), self.span.len() as u64).encode(put);
        if let Some(content) = self.content {
            content.encode(put);
        }
    }
}

impl<'a> Decode<'a> for ActionPair<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let mut action = || {
            let (function, args): (Addr, _) = Decode::decode(input)?;
            Ok((!function.is_null()).then_some(Action { function, args }))
        };
        Ok(Self { finalize: action()?, dealloc: action()? })
    }
}

impl Encode for ActionPair<'_> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        for action in [self.finalize, self.dealloc] {
            action.map_or((Addr::NULL, &[][..]), |it| (it.function, it.args)).encode(put);
        }
    }
}
