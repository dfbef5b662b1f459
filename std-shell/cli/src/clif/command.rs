//! `; run:` and `; print:` lines.

use cranelift_reader::{Comparison, RunCommand, TestFile, parse_run_command};
use jitport_cranelift::cranelift_codegen::data_value::DataValue;
use jitport_cranelift::cranelift_codegen::ir::Function;

use super::program::Program;
use super::source::{Source, check_characters, split_comment};
use super::{FileError, catch_panic, values};

pub(super) struct Command<'a> {
    pub(super) line: usize,
    /// Its function's place in the file.
    index: usize,
    function: &'a Function,
    args: Vec<DataValue>,
    /// Whether the results must equal or differ from these values. `None` for `; print:`.
    expected: Option<(bool, Vec<DataValue>)>,
}

/// The commands among the comments of `file`, in order.
pub(super) fn all<'a>(
    source: &Source,
    file: &'a TestFile<'_>,
) -> Result<Vec<Command<'a>>, FileError> {
    let command = |(line, comment): (usize, &String)| {
        let (verb, rest) = split_verb(comment)?;
        let begun = file.functions.partition_point(|(_, it)| it.location.line_number <= line);
        let command = Command::parse(file, begun.saturating_sub(1), line, verb, rest);
        Some(command.map_err(|fault| FileError::at(line, fault)))
    };
    (1..).zip(&source.comments).filter_map(command).collect()
}

/// Splits off the last word or number, or else the last character.
fn split_last_token(text: &str) -> (&str, &str) {
    let front = text.trim_end_matches(|it: char| it.is_ascii_alphanumeric() || "_.:".contains(it));
    text.split_at(front.len().min(text.floor_char_boundary(text.len().saturating_sub(1))))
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

impl<'a> Command<'a> {
    /// `nearest` is the function that the comment is in or behind.
    fn parse(
        file: &'a TestFile<'_>,
        nearest: usize,
        line: usize,
        verb: &str,
        rest: &str,
    ) -> Result<Self, String> {
        let call = split_comment(rest.trim_start_matches(':')).0.trim();
        check_characters(call)?;
        let name =
            call.split(|it: char| it == '(' || it.is_whitespace()).next().unwrap_or_default();
        let index = match file.functions.iter().position(|it| it.0.name.to_string() == name) {
            Some(index) => index,
            // A command has no way to spell a name such as `u0:1`.
            None if !name.starts_with('%')
                || file.functions[nearest].0.name.get_user().is_some() =>
            {
                nearest
            }
            None => return Err(format!("the file has no function {name}")),
        };
        let function = &file.functions[index].0;
        let text = if rest.is_empty() { verb.into() } else { format!("{verb}: {call}") };
        let parse = |text| catch_panic(|| parse_run_command(text, &function.signature));
        // The reader ignores text after a command. There is some if it parses without its last token.
        let (front, last) = split_last_token(&text);
        if let Ok(Some(_)) = parse(front)? {
            return Err(format!("the command ends before `{last}`"));
        }
        let parsed = parse(&text)?;
        let mismatch = |error: cranelift_reader::ParseError| {
            format!("{}, in a command for `{}{}`", error.message, function.name, function.signature)
        };
        let (invocation, expected) = match parsed.map_err(mismatch)?.ok_or("this is no command")? {
            RunCommand::Print(invocation) => (invocation, None),
            // A bare `; run` asks for anything but zero. The reader gives that zero only 8 bits.
            RunCommand::Run(invocation, ..) if rest.is_empty() => {
                let zero = DataValue::from_integer(0, function.signature.returns[0].value_type);
                (invocation, Some((false, vec![zero.map_err(|error| error.to_string())?])))
            }
            RunCommand::Run(invocation, comparison, values) => {
                (invocation, Some((comparison == Comparison::Equals, values)))
            }
        };
        Ok(Self { line, index, function, args: invocation.args, expected })
    }

    /// Makes the call and returns the line to print, as an `Err` if the command failed.
    pub(super) fn run(&self, program: &Program) -> Result<String, String> {
        let Function { name, stencil, .. } = self.function;
        let call = format!("{name}({})", values::list(&self.args, &stencil.signature.params));
        let results =
            program.call(self.index, &self.args).map_err(|end| format!("FAILED: {call} {end}"))?;
        let shown = |results| values::results(results, &stencil.signature.returns);
        let Some((are_equal, expected)) = &self.expected else {
            return Ok(format!("{call} -> {}", shown(&results)));
        };
        match (are_equal, results.iter().zip(expected).all(|(got, it)| got.bitwise_eq(it))) {
            (true, true) => Ok(format!("ok: {call} == {}", shown(expected))),
            (false, false) => Ok(format!("ok: {call} != {}", shown(expected))),
            (true, false) => Err(format!(
                "FAILED: {call} gave {}, expected {}",
                shown(&results),
                shown(expected)
            )),
            (false, true) => {
                Err(format!("FAILED: {call} gave {}, expected anything else", shown(&results)))
            }
        }
    }
}
