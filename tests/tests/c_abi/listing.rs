//! `api/c.txt`, which has a line for each promise of the headers.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use jitport_tests::c_library::crate_folder;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::stdout_of;
use jitport_tests::tests;
use jitport_tests::tools::CLANG;
use jitport_tests::workshop::Workshop;

const TITLE: &str = "# The public C API. Fields are numbered in order. Lines may only be added.\n";

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![it_has_what_the_headers_declare, every_kind_of_break_loses_a_line];
    tests.extend(tests![
        for ["x86_64-linux-gnu", "i686-linux-gnu", "thumbv7em-none-eabi"] =>
            no_struct_that_may_grow_ends_in_padding
    ]);
    tests
}

pub(crate) fn header(name: &str) -> String {
    fs::read_to_string(crate_folder().join("include").join(name)).unwrap()
}

/// A macro, type or function, on one line and without comments.
pub(crate) struct Declaration {
    /// `both`, `hosted` or `freestanding`.
    pub(crate) library: &'static str,
    text: String,
}

impl Declaration {
    pub(crate) fn function(&self) -> Option<&str> {
        let is_function = !self.text.starts_with("typedef") && !self.text.starts_with('#');
        self.text.split_once('(').filter(|_| is_function)?.0.rsplit([' ', '*']).next()
    }

    /// A struct's name, and its fields.
    fn fields(&self) -> Option<(&str, Vec<&str>)> {
        let (name, body) = self.text.strip_prefix("typedef struct ")?.split_once(" { ")?;
        Some((name, body.split_once("; }")?.0.split("; ").collect()))
    }

    fn may_grow(&self) -> bool {
        self.fields().is_some_and(|(_, fields)| fields[0] == "size_t size")
    }

    fn promises(&self) -> Vec<String> {
        if self.text.starts_with("#define JITPORT_VERSION_") {
            return vec![self.text.rsplit_once(' ').unwrap().0.into()];
        }
        let Some((name, fields)) = self.fields() else { return vec![self.text.clone()] };
        let extent = match self.may_grow() {
            true => format!("struct {name} may grow"),
            false => format!("struct {name} ends at field {:02}", fields.len()),
        };
        let fields = fields.iter().zip(1..);
        fields.map(|(it, at)| format!("struct {name} field {at:02} {it}")).chain([extent]).collect()
    }
}

/// What `header`, which has cbindgen's layout, declares.
pub(crate) fn declarations(header: &str) -> Vec<Declaration> {
    let (mut all, mut library, mut text) = (Vec::new(), "both", String::new());
    for line in header.lines().map(|line| line.split("//").next().unwrap().trim()) {
        match line {
            "#if defined(JITPORT_HOSTED)" | "#ifndef JITPORT_FREESTANDING" => library = "hosted",
            "#if !defined(JITPORT_HOSTED)" => library = "freestanding",
            "#endif" => library = "both",
            "" | "extern \"C\" {" | "}" => {}
            _ if line.starts_with("#define") => {
                all.push(Declaration { library, text: line.into() })
            }
            _ if line.starts_with('#') => {}
            _ => text = format!("{text} {line}"),
        }
        if text.ends_with(';') && text.contains('{') == text.contains('}') {
            all.push(Declaration { library, text: text.trim_matches([' ', ';']).into() });
            text.clear();
        }
    }
    assert_eq!(text, "", "the header ends inside a declaration");
    all
}

/// The headers other than `jitport.h`, each with the word that its lines start with.
const ADAPTERS: [(&str, &str); 8] = [
    ("asmjit", "jitport_asmjit.h"),
    ("llvm", "jitport/heap_memory_manager.h"),
    ("llvm", "jitport/ring_transport.h"),
    ("llvm", "jitport_llvm.h"),
    ("llvm", "jitport_llvm_c.h"),
    ("llvm", "jitport_rtdyld.h"),
    ("sljit", "jitport_sljit.h"),
    ("xbyak", "jitport_xbyak.h"),
];

/// What an adapter's header promises: each item at the left margin that has a `///` comment, and
/// the public members that are not its peer's own interface.
fn documented(header: &str) -> Vec<String> {
    let one_line = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut all = Vec::new();
    for item in header.split("\n///").skip(1).filter_map(|it| Some(it.split_once('\n')?.1)) {
        let code = item.lines().map(|line| line.split("//").next().unwrap());
        let code = code.collect::<Vec<_>>().join("\n");
        if let Some(definition) = code.strip_prefix("#define ") {
            all.push(format!("#define {}", definition.split(' ').next().unwrap()));
            continue;
        }
        let (head, body) = code.split_once(" {").unwrap();
        let Some((kind @ ("class" | "struct"), head)) = head.split_once(' ') else {
            all.push(one_line(head));
            continue;
        };
        let name = head.split(' ').next().unwrap();
        all.push(format!("{kind} jitport::{head}"));
        let body = body.trim_start_matches("\npublic:").split("\n};").next().unwrap();
        let (mut depth, mut member) = (0, String::new());
        for it in body.split("\nprivate:").next().unwrap().chars() {
            match (it, depth) {
                ('{' | ';', 0) if member.contains(" override") => member.clear(),
                ('{' | ';', 0) => {
                    let signature = one_line(member.split(" : ").next().unwrap());
                    all.push(format!("{kind} jitport::{name} has {signature}"));
                    member.clear();
                }
                (_, 0) => member.push(it),
                _ => {}
            }
            depth += i32::from(it == '{') - i32::from(it == '}');
        }
    }
    all
}

/// The promises of the headers that `read` gives.
fn listing(read: impl Fn(&str) -> String) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for it in declarations(&read("jitport.h")) {
        all.extend(it.promises().iter().map(|promise| format!("{}: {promise}", it.library)));
    }
    for (peer, name) in ADAPTERS {
        all.extend(documented(&read(name)).iter().map(|promise| format!("{peer}: {promise}")));
    }
    all
}

fn it_has_what_the_headers_declare() -> Outcome {
    let path = crate_folder().with_file_name("api").join("c.txt");
    let promised = fs::read_to_string(&path).unwrap();
    let promised = BTreeSet::from_iter(promised.lines().skip(1).map(String::from));
    let present = listing(header);

    let fresh = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c.txt");
    fs::write(&fresh, present.iter().fold(TITLE.to_owned(), |all, it| all + it + "\n")).unwrap();
    let broken = Vec::from_iter(promised.difference(&present));
    assert!(broken.is_empty(), "these promises are broken: {broken:#?}");
    let (new, from, to) = (Vec::from_iter(&present - &promised), fresh.display(), path.display());
    assert!(new.is_empty(), "to promise {new:#?}, run: cp {from} {to}");
    Ok(())
}

fn every_kind_of_break_loses_a_line() -> Outcome {
    let before = listing(header);
    let is_a_break = |old: &str, new: &str| {
        let after = listing(|name| header(name).replacen(old, new, 1));
        assert!(after != before, "no header has {old}");
        !after.is_superset(&before)
    };
    for (old, new) in [
        ("JITPORT_ERROR_BUSY 8", "JITPORT_ERROR_BUSY 80"),
        ("typedef int32_t jitport_status", "typedef int64_t jitport_status"),
        ("const void **entry);", "void **entry);"),
        ("size_t image, bool aborted", "size_t image, int aborted"),
        ("  size_t budget;", "  size_t inserted;\n  size_t budget;"),
        ("  uint32_t code;", "  uint32_t code;\n  size_t appended;"),
        (
            "jitport_status jitport_heap_trim",
            "#if defined(JITPORT_HOSTED)\njitport_status jitport_heap_trim",
        ),
        ("size_t maxFrame = 1 << 30", "size_t maxFrame"),
        ("auto createInExecutor", "auto startExecutor"),
        ("std::string orcRuntime", "const char *orcRuntime"),
    ] {
        assert!(is_a_break(old, new), "{new}");
    }
    assert!(!is_a_break("  size_t reservation;", "  size_t reservation;\n  size_t appended;"));
    Ok(())
}

/// A later field would lie there, and take what a program left in it for a value.
fn no_struct_that_may_grow_ends_in_padding(target: &str) -> Outcome {
    let (workshop, all) = (Workshop::new(), declarations(&header("jitport.h")));
    for (absent, flag) in [("freestanding", "-DHOSTED"), ("hosted", "-DJITPORT_FREESTANDING")] {
        let mut code = String::from("#include <jitport.h>\n");
        for growing in all.iter().filter(|it| it.library != absent && it.may_grow()) {
            let (name, fields) = growing.fields().unwrap();
            let longer = format!("struct longer_{name} {{ {}; char next; }}", fields.join("; "));
            code += &format!("{longer};\n");
            code += &format!(
                "_Static_assert(offsetof(struct longer_{name}, next) == sizeof({name}), \"\");\n"
            );
        }
        assert!(code.contains("longer_jitport_heap_options"));
        let mut clang = CLANG.command()?;
        clang.args(["-fsyntax-only", "-ffreestanding", flag, "-target", target, "-I"]);
        stdout_of(clang.arg(crate_folder().join("include")).arg(workshop.write("ends.c", code)));
    }
    Ok(())
}
