//! From a file's bytes to Cranelift's functions.

use std::fs;
use std::path::Path;

use cranelift_reader::{ParseOptions, TestFile, parse_test};
use jitport_cranelift::cranelift_codegen::isa::CallConv;
use target_lexicon::HOST;

use super::targets::Header;
use super::{FileError, catch_panic};

/// The prefixes of the entities for which the reader allocates every number up to the highest used.
const NUMBERED: [&str; 7] = ["v", "ss", "dss", "dt", "gv", "sig", "fn"];

/// An entity's number may be this high, or as high as its file has bytes of code.
const MAX_NUMBER: usize = 1_000_000;

pub(super) struct Source {
    pub(super) header: Header,
    /// The comment of each line, or an empty string. The reader loses some, as after an alias.
    pub(super) comments: Vec<String>,
    /// The file with its comments and other targets' lines blanked, so line numbers still match.
    text: String,
}

impl Source {
    pub(super) fn read(path: &Path) -> Result<Self, FileError> {
        let unreadable = |error| FileError::new(format!("cannot read it: {error}"));
        Ok(Self::new(&fs::read(path).map_err(unreadable)?))
    }

    pub(super) fn new(bytes: &[u8]) -> Self {
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
        let (mut lines, comments): (Vec<_>, Vec<_>) =
            text.split(['\n', '\r']).map(split_comment).map(|(code, it)| (code, it.into())).unzip();
        let header = Header::take_from(&mut lines);
        Self { header, comments, text: lines.join("\n") }
    }

    pub(super) fn parse(&self) -> Result<TestFile<'_>, FileError> {
        for (line, text) in (1..).zip(self.text.lines()) {
            let check = |code| check_characters(code).and_then(|()| self.check_numbers(code));
            let mut outside_strings = text.split('"').step_by(2);
            outside_strings.try_for_each(check).map_err(|fault| FileError::at(line, fault))?;
        }
        let parsed =
            parse(&self.text).map_err(|panic| FileError::at(self.line_of_panic(), panic))?;
        let file = parsed
            .map_err(|error| FileError::at(error.location.line_number.max(1), error.message))?;
        if file.functions.is_empty() { Err(FileError::new("it has no function")) } else { Ok(file) }
    }

    /// One slip such as `v999999999` would take gigabytes.
    fn check_numbers(&self, code: &str) -> Result<(), String> {
        let most = MAX_NUMBER.max(self.text.len());
        let is_too_high = |word: &&str| {
            let number = |prefix| word.strip_prefix(prefix)?.parse::<usize>().ok();
            NUMBERED.into_iter().find_map(number).is_some_and(|number| number > most)
        };
        let mut words = code.split(|it: char| !it.is_ascii_alphanumeric() && !"%_".contains(it));
        words
            .find(is_too_high)
            .map_or(Ok(()), |it| Err(format!("the number of {it} is over {most}")))
    }

    /// A panic of the reader has no location, so this bisects for the shortest prefix that causes it.
    fn line_of_panic(&self) -> usize {
        let ends = Vec::from_iter(self.text.match_indices('\n').map(|(end, _)| end + 1));
        1 + ends.partition_point(|&end| parse(&self.text[..end]).is_ok())
    }
}

/// A comment starts at the first semicolon that is not in a string.
pub(super) fn split_comment(line: &str) -> (&str, &str) {
    let mut is_quoted = false;
    let starts_it = |it| {
        is_quoted ^= it == '"';
        it == ';' && !is_quoted
    };
    line.split_once(starts_it).unwrap_or((line, ""))
}

/// The reader skips a character that the language does not have, and blames a later line.
pub(super) fn check_characters(code: &str) -> Result<(), String> {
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
    catch_panic(|| parse_test(text, options))
}
