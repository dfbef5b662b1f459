//! Values, and what the operators do with them.

use std::fmt;

use jitport::runtime::Key;

use crate::bytecode::Operator;

/// The bits of a [`Value`] that hold its [`Tag`].
pub(crate) const TAG_MASK: u64 = 7;

/// A value's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tag {
    Nil,
    Int,
    Float,
    Function,
    Generator,
    Object,
}

/// The runtime's key for a type, name, shape or function, each of which has a number from zero.
pub(crate) fn key(number: usize) -> Key {
    Key::new(number + 1).expect("it is not zero")
}

/// A tag in the low bits. The rest is an address, or the high half is a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct Value(pub(crate) u64);

impl Value {
    pub(crate) const NIL: Self = Self(0);
    pub(crate) const TRUE: Self = Self::new(Tag::Int, 1);

    pub(crate) const fn new(tag: Tag, payload: u32) -> Self {
        Self((payload as u64) << 32 | tag as u64)
    }

    pub(crate) fn int(number: i32) -> Self {
        Self::new(Tag::Int, number.cast_unsigned())
    }

    pub(crate) fn float(number: f32) -> Self {
        Self::new(Tag::Float, number.to_bits())
    }

    /// Its word as the runtime keeps one, which is none for nil.
    pub(crate) fn key(self) -> Option<Key> {
        Key::new(self.0 as usize)
    }

    pub(crate) fn tag(self) -> Tag {
        use Tag::*;
        [Nil, Int, Float, Function, Generator, Object][(self.0 & TAG_MASK) as usize]
    }

    /// The payload, if this is a `tag`.
    pub(crate) fn payload(self, tag: Tag) -> Option<u32> {
        (self.tag() == tag).then_some((self.0 >> 32) as u32)
    }

    fn as_int(self) -> Option<i32> {
        self.payload(Tag::Int).map(u32::cast_signed)
    }

    fn as_float(self) -> Option<f32> {
        self.payload(Tag::Float).map(f32::from_bits).or(self.as_int().map(|number| number as f32))
    }

    /// Integers become floats when they overflow, and what is not a number gives nil.
    pub(crate) fn apply(self, operator: Operator, right: Self) -> Self {
        let truth = |holds| if holds { Self::TRUE } else { Self::NIL };
        let exact = self.as_int().zip(right.as_int()).and_then(|(left, right)| match operator {
            Operator::Add => left.checked_add(right).map(Self::int),
            Operator::Subtract => left.checked_sub(right).map(Self::int),
            Operator::Multiply => left.checked_mul(right).map(Self::int),
            Operator::Less => Some(truth(left < right)),
        });
        let rounded = self.as_float().zip(right.as_float()).map(|(left, right)| match operator {
            Operator::Add => Self::float(left + right),
            Operator::Subtract => Self::float(left - right),
            Operator::Multiply => Self::float(left * right),
            Operator::Less => truth(left < right),
        });
        exact.or(rounded).unwrap_or(Self::NIL)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.as_int(), self.as_float()) {
            (Some(number), _) => write!(f, "{number}"),
            (_, Some(number)) => write!(f, "{number:?}"),
            _ => write!(f, "<{:?}>", self.tag()),
        }
    }
}
