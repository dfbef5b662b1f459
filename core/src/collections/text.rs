//! The text of an error.

use core::fmt::{self, Write};

use crate::platform::Platform;

use super::Boxed;

/// The most bytes that a [`Text`] holds: with its length, a block of 1 KiB.
const CAPACITY: usize = 1000;
const ELLIPSIS: &str = "...";

/// An error message of at most 1,000 bytes. Making one cannot fail: what does not fit is cut.
pub struct Text<P: Platform>(Option<Boxed<heapless::String<CAPACITY>, P>>);

impl<P: Platform> Text<P> {
    /// What `message` displays.
    pub fn new(platform: &P, message: impl fmt::Display) -> Self {
        Self::of(platform, &message)
    }

    fn of(platform: &P, message: &dyn fmt::Display) -> Self {
        Self(Boxed::new(platform, heapless::String::new()).ok().map(|mut text| {
            write_truncated(message, CAPACITY, &mut |part| _ = text.push_str(part));
            text
        }))
    }

    /// The message.
    pub fn as_str(&self) -> &str {
        self.0.as_ref().map_or("(no memory was left for this message)", |text| text.as_str())
    }
}

impl<P: Platform> Clone for Text<P> {
    fn clone(&self) -> Self {
        Self(self.0.as_ref().and_then(|text| Boxed::new(text.platform(), (**text).clone()).ok()))
    }
}

impl<P: Platform> fmt::Display for Text<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl<P: Platform> fmt::Debug for Text<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl<P: Platform> core::error::Error for Text<P> {}

/// Gives `push` the text of `message`, in parts that come to at most `capacity` bytes.
///
/// A text that leaves no room for `...` is cut between two characters, and ends with that.
pub fn write_truncated(message: &dyn fmt::Display, capacity: usize, push: &mut dyn FnMut(&str)) {
    struct Truncating<'a> {
        room: usize,
        push: &'a mut dyn FnMut(&str),
    }

    impl Write for Truncating<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let fits = text.floor_char_boundary(self.room);
            (self.push)(&text[..fits]);
            self.room -= fits;
            if fits == text.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }

    if write!(Truncating { room: capacity - ELLIPSIS.len(), push }, "{message}").is_err() {
        push(ELLIPSIS);
    }
}

/// Shows untrusted bytes so that they cannot forge a line of a log or drive a terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Escaped<'a>(pub &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '\t' => f.write_str(r"\t"),
                    '\n' => f.write_str(r"\n"),
                    '\r' => f.write_str(r"\r"),
                    _ if character.is_control() => write!(f, r"\u{{{:x}}}", u64::from(character)),
                    _ => f.write_char(character),
                }?;
            }
            // None of these is ASCII, so each has two digits.
            chunk.invalid().iter().try_for_each(|&byte| write!(f, r"\x{:x}", u64::from(byte)))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn a_peers_bytes_stay_text() {
        let text = Text::new(&Fake::with_page_size(4096), Escaped(b"caf\xc3\xa9\n\x1b[2J\xff"));
        assert_eq!(text.as_str(), r"café\n\u{1b}[2J\xff");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let text = Text::new(&Fake::with_page_size(4096), "é".repeat(CAPACITY));
        assert_eq!(text.as_str(), "é".repeat(498) + "...");
    }

    #[test]
    fn a_message_without_memory_says_so() {
        let platform = Fake::with_page_size(4096);
        platform.refuse_everything(1);
        assert!(Text::new(&platform, "lost").as_str().contains("no memory"));
    }
}
