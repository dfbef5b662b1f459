//! A format, cut into text and conversions.

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u8 {
        const LEFT = 1;
        const PLUS = 2;
        const SPACE = 4;
        const ALTERNATE = 8;
        const ZEROS = 16;
        /// Not written as a flag: the conversion's letter is a capital.
        const UPPER = 32;
    }
}

/// A width or a precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Amount {
    Absent,
    Written(usize),
    /// `*`, an `int` before the value, or `*2$`.
    Passed(Position),
}

/// Which argument, from 0, if the format numbers them.
pub(super) type Position = Option<usize>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Radix {
    Binary = 2,
    Octal = 8,
    Decimal = 10,
    Hex = 16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notation {
    Fixed,
    Scientific,
    General,
    Hex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Conversion {
    Signed {
        bits: u32,
    },
    Unsigned {
        bits: u32,
        radix: Radix,
    },
    Float(Notation),
    Byte,
    WideCharacter,
    String,
    WideString,
    Pointer,
    /// `%n`.
    Count,
    Percent,
    /// Anything else, which is printed as it is written.
    Unknown,
}

impl Conversion {
    /// The bytes of its value in an argument block. A GPU's `long double` is a `double`.
    pub(super) fn size(self) -> usize {
        match self {
            Self::Percent | Self::Unknown => 0,
            Self::Byte | Self::WideCharacter => 4,
            Self::Signed { bits } | Self::Unsigned { bits, .. } => bits.max(32) as usize / 8,
            Self::Float(_) | Self::String | Self::WideString | Self::Pointer | Self::Count => 8,
        }
    }
}

/// From a `%` to its conversion's letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Directive<'a> {
    pub(super) source: &'a [u8],
    pub(super) position: Position,
    pub(super) flags: Flags,
    pub(super) width: Amount,
    pub(super) precision: Amount,
    pub(super) conversion: Conversion,
}

impl Directive<'_> {
    /// The arguments that it takes, in order, each with its size.
    pub(super) fn items(self) -> impl Iterator<Item = (Position, usize)> {
        let star =
            |amount| if let Amount::Passed(position) = amount { (position, 4) } else { (None, 0) };
        let items =
            [star(self.width), star(self.precision), (self.position, self.conversion.size())];
        items.into_iter().filter(|&(_, size)| size > 0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Piece<'a> {
    Text(&'a [u8]),
    Directive(Directive<'a>),
}

/// What is left of a format.
#[derive(Clone, Debug)]
pub(super) struct Pieces<'a>(pub(super) &'a [u8]);

impl<'a> Iterator for Pieces<'a> {
    type Item = Piece<'a>;

    fn next(&mut self) -> Option<Piece<'a>> {
        if *self.0.first()? == b'%' {
            return Some(Piece::Directive(self.directive()));
        }
        let len = self.0.iter().position(|&byte| byte == b'%').unwrap_or(self.0.len());
        self.0.split_off(..len).map(Piece::Text)
    }
}

impl<'a> Pieces<'a> {
    fn directive(&mut self) -> Directive<'a> {
        let start = self.0;
        self.eat(b"%");
        let position = self.position();
        let mut flags = self.flags();
        let width = self.amount();
        let precision = match self.eat(b".").then(|| self.amount()) {
            Some(Amount::Absent) => Amount::Written(0),
            precision => precision.unwrap_or(Amount::Absent),
        };
        let wide = self.0.starts_with(b"l");
        let bits = self.length();
        let letter = self.0.split_off_first().copied().unwrap_or(0);
        flags.set(Flags::UPPER, letter.is_ascii_uppercase());
        let conversion = match letter {
            b'd' | b'i' => Conversion::Signed { bits },
            b'u' => Conversion::Unsigned { bits, radix: Radix::Decimal },
            b'o' => Conversion::Unsigned { bits, radix: Radix::Octal },
            b'x' | b'X' => Conversion::Unsigned { bits, radix: Radix::Hex },
            b'b' | b'B' => Conversion::Unsigned { bits, radix: Radix::Binary },
            b'f' | b'F' => Conversion::Float(Notation::Fixed),
            b'e' | b'E' => Conversion::Float(Notation::Scientific),
            b'g' | b'G' => Conversion::Float(Notation::General),
            b'a' | b'A' => Conversion::Float(Notation::Hex),
            b'c' if wide => Conversion::WideCharacter,
            b'c' => Conversion::Byte,
            b's' if wide => Conversion::WideString,
            b's' => Conversion::String,
            b'p' => Conversion::Pointer,
            b'n' => Conversion::Count,
            b'%' => Conversion::Percent,
            _ => Conversion::Unknown,
        };
        let source = &start[..start.len() - self.0.len()];
        Directive { source, position, flags, width, precision, conversion }
    }

    fn flags(&mut self) -> Flags {
        let mut flags = Flags::empty();
        loop {
            flags |= match self.0.first() {
                Some(b'-') => Flags::LEFT,
                Some(b'+') => Flags::PLUS,
                Some(b' ') => Flags::SPACE,
                Some(b'#') => Flags::ALTERNATE,
                Some(b'0') => Flags::ZEROS,
                // The C locale does not group digits.
                Some(b'\'') => Flags::empty(),
                _ => return flags,
            };
            self.0 = &self.0[1..];
        }
    }

    fn amount(&mut self) -> Amount {
        if self.eat(b"*") {
            return Amount::Passed(self.position());
        }
        self.number().map_or(Amount::Absent, Amount::Written)
    }

    fn position(&mut self) -> Position {
        let mut ahead = self.clone();
        let position = ahead.number()?.checked_sub(1)?;
        ahead.eat(b"$").then(|| self.0 = ahead.0)?;
        Some(position)
    }

    fn number(&mut self) -> Option<usize> {
        let mut written = None;
        while let [digit @ b'0'..=b'9', rest @ ..] = self.0 {
            let tens = written.unwrap_or(0usize).saturating_mul(10);
            written = Some(tens.saturating_add(usize::from(digit - b'0')));
            self.0 = rest;
        }
        written
    }

    /// The bits of an integer with the length modifier that comes next.
    fn length(&mut self) -> u32 {
        let (len, bits) = match self.0 {
            [b'h', b'h', ..] => (2, 8),
            [b'h', ..] => (1, 16),
            [b'l', b'l', ..] => (2, 64),
            [b'l' | b'j' | b'z' | b't' | b'q' | b'L', ..] => (1, 64),
            [b'w', b'8', ..] => (2, 8),
            [b'w', b'1', b'6', ..] => (3, 16),
            [b'w', b'3', b'2', ..] => (3, 32),
            [b'w', b'6', b'4', ..] => (3, 64),
            _ => (0, 32),
        };
        self.0 = &self.0[len..];
        bits
    }

    fn eat(&mut self, prefix: &[u8]) -> bool {
        self.0.strip_prefix(prefix).map(|rest| self.0 = rest).is_some()
    }
}
