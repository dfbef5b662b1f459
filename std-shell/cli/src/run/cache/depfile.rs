//! The makefile rules in which a compiler or a linker lists the files that it has read.
//!
//! A name that is misread is no file, and its product is then not reused.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// The prerequisites of the first rule in the file at `path`.
pub(in crate::run) fn read(path: &Path, has_escapes: bool) -> Option<Vec<PathBuf>> {
    prerequisites(&fs::read(path).ok()?, has_escapes)
}

/// GNU ld has no escapes, and writes each name on a line of its own.
fn prerequisites(text: &[u8], has_escapes: bool) -> Option<Vec<PathBuf>> {
    let colon = text.windows(2).position(|pair| matches!(pair, b": " | b":\n"))?;
    let (mut rest, mut names) = (&text[colon + 1..], vec![Vec::new()]);
    loop {
        let name = names.last_mut()?;
        let (byte, len) = match *rest {
            [] | [b'\n', ..] => break,
            [b' ', b'\\', b'\n', ..] => (None, 3),
            [b' ', ..] if has_escapes || name.is_empty() => (None, 1),
            [b'\\', byte @ (b' ' | b'#'), ..] | [b'$', byte @ b'$', ..] if has_escapes => {
                (Some(byte), 2)
            }
            [byte, ..] => (Some(byte), 1),
        };
        match byte {
            Some(byte) => name.push(byte),
            None => names.push(Vec::new()),
        }
        rest = &rest[len..];
    }
    names.retain(|name| !name.is_empty());
    Some(names.into_iter().map(|name| OsString::from_vec(name).into()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_back_as_either_tool_wrote_them() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut name = |_| -> String {
                let middle = (0..random.usize(..6))
                    .map(|_| random.choice(['a', ' ', 'é', '#', '$', ':', '/']));
                format!("<{}>", middle.flatten().collect::<String>())
            };
            let names: Vec<_> = (0..3).map(&mut name).collect();
            let escaped =
                |name: &String| name.replace(' ', "\\ ").replace('#', "\\#").replace('$', "$$");
            let [a, b, c] = [0, 1, 2].map(|index| escaped(&names[index]));
            let by_clang = format!("x: {a} {b} \\\n  {c}\n");
            let by_ld = format!("x: \\\n  {}\n\nother:\n", names.join(" \\\n  "));
            let expected = Some(names.iter().map(PathBuf::from).collect());
            assert_eq!(prerequisites(by_clang.as_bytes(), true), expected);
            assert_eq!(prerequisites(by_ld.as_bytes(), false), expected);

            let mut garbage = by_clang.into_bytes();
            random.shuffle(&mut garbage);
            let names = prerequisites(&garbage, random.bool()).unwrap_or_default();
            assert!(names.iter().map(|name| name.as_os_str().len()).sum::<usize>() < garbage.len());
        }
    }
}
