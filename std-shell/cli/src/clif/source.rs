//! From a file's bytes to Cranelift's functions.

use std::fs;
use std::path::Path;

use cranelift_reader::{ParseOptions, TestFile, parse_test};
use jitport_cranelift::cranelift_codegen::isa::CallConv;
use target_lexicon::HOST;

use super::targets::Header;
use super::{Mistake, guarded};

pub(super) struct Source {
    pub(super) header: Header,
    /// Line for line the file's, without what is meant for other targets.
    text: String,
    line_starts: Vec<usize>,
}

impl Source {
    pub(super) fn read(path: &Path) -> Result<Self, Mistake> {
        let bytes =
            fs::read(path).map_err(|error| Mistake::new(format!("cannot read it: {error}")))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let text = text.replace("\r\n", "\n");
        let mut lines: Vec<_> = text.split(['\n', '\r']).collect();
        let header = Header::take_from(&mut lines);
        let starts =
            lines.iter().scan(0, |end, line| Some(std::mem::replace(end, *end + line.len() + 1)));
        Ok(Self { header, line_starts: starts.collect(), text: lines.join("\n") })
    }

    pub(super) fn parse(&self) -> Result<TestFile<'_>, Mistake> {
        // The reader skips such a character, and blames a later line.
        for (line, text) in (1..).zip(self.text.lines()) {
            check_characters(text).map_err(|stray| Mistake::at(line, stray))?;
        }
        let parsed = parse(&self.text).map_err(|panic| Mistake::at(self.line_of_panic(), panic))?;
        let file = parsed
            .map_err(|error| Mistake::at(error.location.line_number.max(1), error.message))?;
        if file.functions.is_empty() { Err(Mistake::new("it has no function")) } else { Ok(file) }
    }

    /// The line that `part` of the parsed text starts on.
    pub(super) fn line_of(&self, part: &str) -> usize {
        let offset = part.as_ptr().addr() - self.text.as_ptr().addr();
        self.line_starts.partition_point(|&start| start <= offset)
    }

    /// A panic has no location, but the text before its line does not cause it.
    fn line_of_panic(&self) -> usize {
        self.line_starts.partition_point(|&start| parse(&self.text[..start]).is_ok())
    }
}

/// Outside comments and strings, the language has only ASCII.
pub(super) fn check_characters(line: &str) -> Result<(), String> {
    let code = line.split([';', '"']).next().unwrap_or_default();
    let is_known =
        |it: char| it.is_ascii_graphic() && !"$&'/?\\^`|~".contains(it) || it.is_ascii_whitespace();
    match code.chars().find(|&it| !is_known(it)) {
        Some(stray) => Err(format!("unexpected character {stray:?}")),
        None => Ok(()),
    }
}

fn parse(text: &str) -> Result<cranelift_reader::ParseResult<TestFile<'_>>, String> {
    // With C's convention as the default, a function can call the C library as it is written.
    let default_calling_convention = CallConv::triple_default(&HOST);
    let options =
        ParseOptions { default_calling_convention, unwind_info: true, ..Default::default() };
    guarded(|| parse_test(text, options))
}
