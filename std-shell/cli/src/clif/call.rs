//! The call that a command asks for, and the results that it expects.

use cranelift_reader::{Comparison, RunCommand, TestFile, parse_run_command};
use jitport_cranelift::cranelift_codegen::data_value::DataValue;
use jitport_cranelift::cranelift_codegen::ir::Function;

use super::program::Program;
use super::{catch_panic, values};

pub(super) struct Call<'a> {
    /// Its function's place in the file.
    index: usize,
    pub(super) function: &'a Function,
    args: Vec<DataValue>,
    /// Whether the results must equal or differ from these values. `None` for `; print:`.
    expected: Option<(bool, Vec<DataValue>)>,
}

/// Splits off the last word or number, or else the last character.
fn split_last_token(text: &str) -> (&str, &str) {
    let front = text.trim_end_matches(|it: char| it.is_ascii_alphanumeric() || "_.:".contains(it));
    text.split_at(front.len().min(text.floor_char_boundary(text.len().saturating_sub(1))))
}

impl<'a> Call<'a> {
    /// Reads the command `text` as a call of the function at `index`, whatever name it gives.
    pub(super) fn parse(file: &'a TestFile<'_>, index: usize, text: &str) -> Result<Self, String> {
        let function = &file.functions[index].0;
        let parse = |text| catch_panic(|| parse_run_command(text, &function.signature));
        // The reader ignores text after a command. There is some if it parses without its last token.
        let (front, last) = split_last_token(text);
        if let Ok(Some(_)) = parse(front)? {
            return Err(format!("the command ends before `{last}`"));
        }
        let parsed = parse(text)?;
        let mismatch = |error: cranelift_reader::ParseError| {
            format!("{}, in a command for `{}{}`", error.message, function.name, function.signature)
        };
        let (invocation, expected) = match parsed.map_err(mismatch)?.ok_or("this is no command")? {
            RunCommand::Print(invocation) => (invocation, None),
            // A bare `; run` asks for anything but zero. The reader gives that zero only 8 bits.
            RunCommand::Run(invocation, ..) if text == "run" => {
                let zero = DataValue::from_integer(0, function.signature.returns[0].value_type);
                (invocation, Some((false, vec![zero.map_err(|error| error.to_string())?])))
            }
            RunCommand::Run(invocation, comparison, values) => {
                (invocation, Some((comparison == Comparison::Equals, values)))
            }
        };
        Ok(Self { index, function, args: invocation.args, expected })
    }

    /// Makes the call and returns the line to print, as an `Err` if the call failed.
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
