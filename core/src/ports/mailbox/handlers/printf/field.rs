//! Padding, and the count of what has been printed.

use super::PrintfError;
use super::directive::Flags;

/// How one value is to look.
#[derive(Clone, Copy, Debug)]
pub(super) struct Style {
    pub(super) flags: Flags,
    pub(super) width: usize,
    pub(super) precision: Option<usize>,
}

impl Style {
    pub(super) fn has(self, flag: Flags) -> bool {
        self.flags.contains(flag)
    }

    pub(super) fn without(self, flags: Flags) -> Self {
        Self { flags: self.flags - flags, ..self }
    }

    pub(super) fn sign(self, negative: bool) -> &'static [u8] {
        match () {
            () if negative => b"-",
            () if self.has(Flags::PLUS) => b"+",
            () if self.has(Flags::SPACE) => b" ",
            () => b"",
        }
    }

    /// Whichever spelling matches the case of the conversion's letter.
    pub(super) fn cased(self, lower: &'static [u8], upper: &'static [u8]) -> &'static [u8] {
        if self.has(Flags::UPPER) { upper } else { lower }
    }
}

/// Part of a field. Zeros are counted and not stored, since a precision may ask for millions.
#[derive(Clone, Copy, Debug)]
pub(super) enum Part<'a> {
    Text(&'a [u8]),
    Zeros(usize),
}

impl Part<'_> {
    fn len(&self) -> usize {
        match *self {
            Self::Text(text) => text.len(),
            Self::Zeros(count) => count,
        }
    }
}

/// Passes text to the caller, and fails once it would exceed the limit.
pub(super) struct Output<'a> {
    emit: &'a mut dyn FnMut(&[u8]),
    written: usize,
    limit: usize,
}

impl<'a> Output<'a> {
    pub(super) fn new(limit: usize, emit: &'a mut dyn FnMut(&[u8])) -> Self {
        // The count has to fit the `int` that `printf` returns.
        Self { emit, written: 0, limit: limit.min(i32::MAX as usize) }
    }

    pub(super) fn written(&self) -> usize {
        self.written
    }

    pub(super) fn text(&mut self, text: &[u8]) -> Result<(), PrintfError> {
        self.count_output(text.len())?;
        (self.emit)(text);
        Ok(())
    }

    /// Prints `text`, padded with spaces whatever the flags.
    pub(super) fn word(&mut self, style: Style, text: &[u8]) -> Result<(), PrintfError> {
        self.field(style.without(Flags::ZEROS), [text, b""], &[])
    }

    /// The same for `characters`, which take `len` bytes as UTF-8.
    pub(super) fn characters(
        &mut self,
        style: Style,
        len: usize,
        characters: impl Iterator<Item = char>,
    ) -> Result<(), PrintfError> {
        self.count_output(len.max(style.width))?;
        let padding = style.width.saturating_sub(len);
        let before = if style.has(Flags::LEFT) { 0 } else { padding };
        self.repeat(&[b' '; 64], before);
        characters.for_each(|character| (self.emit)(character.encode_utf8(&mut [0; 4]).as_bytes()));
        self.repeat(&[b' '; 64], padding - before);
        Ok(())
    }

    /// Prints a field. Spaces go around it; the `0` flag's padding goes after the `prefixes`.
    pub(super) fn field(
        &mut self,
        style: Style,
        prefixes: [&[u8]; 2],
        body: &[Part],
    ) -> Result<(), PrintfError> {
        let prefixes = prefixes.map(Part::Text);
        let len = prefixes.iter().chain(body).map(Part::len).fold(0, usize::saturating_add);
        self.count_output(len.max(style.width))?;
        let padding = style.width.saturating_sub(len);
        let (before, zeros, after) = match () {
            () if style.has(Flags::LEFT) => (0, 0, padding),
            () if style.has(Flags::ZEROS) => (0, padding, 0),
            () => (padding, 0, 0),
        };
        self.repeat(&[b' '; 64], before);
        prefixes.into_iter().for_each(|prefix| self.part(prefix));
        self.part(Part::Zeros(zeros));
        body.iter().for_each(|&part| self.part(part));
        self.repeat(&[b' '; 64], after);
        Ok(())
    }

    #[inline]
    fn part(&mut self, part: Part) {
        match part {
            Part::Text([]) => {}
            Part::Text(text) => (self.emit)(text),
            Part::Zeros(count) => self.repeat(&[b'0'; 64], count),
        }
    }

    fn count_output(&mut self, len: usize) -> Result<(), PrintfError> {
        if len > self.limit - self.written {
            return Err(PrintfError::TooLong { limit: self.limit });
        }
        self.written += len;
        Ok(())
    }

    fn repeat(&mut self, run: &[u8], mut count: usize) {
        while count > 0 {
            let len = count.min(run.len());
            (self.emit)(&run[..len]);
            count -= len;
        }
    }
}
