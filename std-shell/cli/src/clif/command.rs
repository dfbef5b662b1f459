//! `; run:` and `; print:` lines, and which function each one means.
//!
//! A line calls the function that it names. Cranelift's own runner ignores the name and calls the
//! function above, so its test files have lines that were copied with a stale name. In a file for
//! that runner, a line that does not hold for its name is tried on the function above, if the file
//! shows that the name may be stale. Otherwise a wrong result could pass by chance.

use std::collections::{HashMap, HashSet};

use cranelift_reader::TestFile;

use super::FileError;
use super::call::Call;
use super::program::Program;
use super::source::{Source, check_characters, split_comment};

pub(super) struct Command<'a> {
    pub(super) line: usize,
    meaning: Meaning<'a>,
}

enum Meaning<'a> {
    Plain(Call<'a>),
    /// The name is stale, so this is a call of the function above.
    Above {
        name: &'a str,
        above: Call<'a>,
    },
    /// The line fits both functions. The one above is tried second, if the name may be stale.
    Either {
        named: Call<'a>,
        above: Call<'a>,
        may_be_stale: bool,
    },
}

/// A command, before it is matched with a function.
struct Line<'a> {
    number: usize,
    verb: &'static str,
    /// What follows the verb, if anything does.
    call: Option<&'a str>,
    /// The function that the comment is in or behind.
    above: Option<usize>,
}

/// A file's functions, by their places in it.
struct Functions<'a> {
    file: &'a TestFile<'a>,
    by_name: HashMap<String, usize>,
    /// Those that a line below them names.
    with_own_lines: HashSet<usize>,
    /// Those that any line names.
    named: HashSet<usize>,
    is_filetest: bool,
}

/// The commands among the comments of `file`, in order.
pub(super) fn all<'a>(
    source: &'a Source,
    file: &'a TestFile<'a>,
) -> Result<Vec<Command<'a>>, FileError> {
    let lines = Vec::from_iter((1..).zip(&source.comments).filter_map(|(number, comment)| {
        let (verb, rest) = split_verb(comment)?;
        let call = (!rest.is_empty()).then(|| split_comment(rest.trim_start_matches(':')).0.trim());
        let begun = file.functions.partition_point(|(_, it)| it.location.line_number <= number);
        Some(Line { number, verb, call, above: begun.checked_sub(1) })
    }));
    let names = file.functions.iter().map(|(function, _)| function.name.to_string());
    let by_name: HashMap<_, _> = names.zip(0..).collect();
    let own = |line: &Line<'_>| line.above.filter(|above| by_name.get(line.name()) == Some(above));
    let with_own_lines = lines.iter().filter_map(own).collect();
    let named = lines.iter().filter_map(|line| by_name.get(line.name()).copied()).collect();
    let is_filetest = source.header.is_filetest;
    let functions = Functions { file, by_name, with_own_lines, named, is_filetest };
    let command = |line: &Line<'a>| match functions.meaning_of(line) {
        Ok(meaning) => Ok(Command { line: line.number, meaning }),
        Err(fault) => Err(FileError::at(line.number, fault)),
    };
    lines.iter().map(command).collect()
}

/// Tells a command, even a misspelt one, from prose that starts with the same word.
fn split_verb(comment: &str) -> Option<(&'static str, &str)> {
    let text = comment.trim_start_matches(|it: char| it == ';' || it.is_whitespace());
    ["run", "print"].into_iter().find_map(|verb| {
        let (word, rest) = text.split_at_checked(verb.len())?;
        let rest = rest.trim();
        let is_exact = word == verb && (rest.is_empty() || rest.starts_with(':'));
        let names_a_function = rest.trim_start_matches(':').trim_start().starts_with('%');
        (is_exact || word.eq_ignore_ascii_case(verb) && names_a_function).then_some((verb, rest))
    })
}

impl<'a> Line<'a> {
    fn name(&self) -> &'a str {
        let mut words =
            self.call.unwrap_or_default().split(|it: char| it == '(' || it.is_whitespace());
        words.next().unwrap_or_default()
    }
}

impl<'a> Functions<'a> {
    fn meaning_of(&self, line: &Line<'a>) -> Result<Meaning<'a>, String> {
        check_characters(line.call.unwrap_or_default())?;
        let text = line.call.map_or(line.verb.into(), |call| format!("{}: {call}", line.verb));
        let call_of = |index| Call::parse(self.file, index, &text);
        let (name, nearest) = (line.name(), line.above.unwrap_or(0));
        let index = self.by_name.get(name).copied();
        // A command has no way to spell a name such as `u0:1`.
        let is_unnamed = self.file.functions[nearest].0.name.get_user().is_some();
        if index.is_none() && (is_unnamed || !name.starts_with('%')) {
            return call_of(nearest).map(Meaning::Plain);
        }
        let named = index.map_or_else(|| Err(format!("the file has no function {name}")), call_of);
        let above = line.above.filter(|&above| self.is_filetest && Some(above) != index);
        let may_be_stale = index.is_none_or(|index| self.with_own_lines.contains(&index))
            || !self.named.contains(&nearest);
        match (named, above.map(call_of)) {
            (Ok(named), Some(Ok(above))) => Ok(Meaning::Either { named, above, may_be_stale }),
            (Err(_), Some(Ok(above))) if may_be_stale => Ok(Meaning::Above { name, above }),
            (named, _) => named.map(Meaning::Plain),
        }
    }
}

impl Command<'_> {
    /// Makes the call and returns the line to print, as an `Err` if the command failed.
    pub(super) fn run(&self, program: &Program) -> Result<String, String> {
        let run_above = |above: &Call<'_>, name: &str| {
            let noted = |text| format!("{text} (the function above; the line names {name})");
            above.run(program).map(noted).map_err(noted)
        };
        match &self.meaning {
            Meaning::Plain(call) => call.run(program),
            Meaning::Above { name, above } => run_above(above, name),
            Meaning::Either { named, above, may_be_stale } => named.run(program).or_else(|failure| {
                let (name, other) = (named.function.name.to_string(), &above.function.name);
                may_be_stale.then(|| run_above(above, &name).ok()).flatten().ok_or_else(|| {
                    format!("{failure} (this ran {name}; Cranelift's runner would call {other}, the function above)")
                })
            }),
        }
    }
}
