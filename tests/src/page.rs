//! The code and the output that a page of the manual shows.

/// The contents of each fenced block of `language`, in order.
pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let all = page.split("```").skip(1).step_by(2);
    all.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// The commands that follow `prompt` in `session`.
pub fn commands<'a>(session: &'a str, prompt: &'a str) -> impl Iterator<Item = &'a str> {
    session.lines().filter_map(move |line| line.strip_prefix(prompt))
}

/// Asserts that the other lines of `session` are among those of `output`, in order. Any text may
/// take the place of `...`, and the amount of white space does not count.
pub fn assert_shown(session: &str, prompt: &str, output: &str) {
    let tidy = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    let mut printed = output.lines().map(tidy);
    for shown in session.lines().filter(|line| !line.starts_with(prompt) && *line != "...") {
        assert!(printed.any(|line| fits(&tidy(shown), &line)), "no {shown:?} in:\n{output}");
    }
}

fn fits(pattern: &str, line: &str) -> bool {
    let Some((start, rest)) = pattern.split_once("...") else { return pattern == line };
    line.strip_prefix(start).is_some_and(|line| {
        (0..=line.len()).filter_map(|at| line.get(at..)).any(|end| fits(rest, end))
    })
}
