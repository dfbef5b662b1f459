//! Running the system's linker through the cache, and putting its messages in the user's terms.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::cache::{Dependencies, depfile};
use super::compile::{Compiler, Object};
use crate::Error;
use crate::llvm::{joined, shown};

/// Has clang link with these `arguments`, among which are the paths of `objects`. The inner error
/// is what the linker said.
pub(super) fn link(
    compiler: &Compiler<'_>,
    objects: &[Object<'_>],
    arguments: &[OsString],
) -> Result<Result<PathBuf, String>, Error> {
    let library_path = env::var_os("LIBRARY_PATH").unwrap_or_default();
    let key = compiler.key((arguments, &library_path, env::var_os("LD_RUN_PATH")));
    let mut refusal = None;
    let product = compiler.cache.get(key, |product, list| {
        let mut clang = compiler.clang();
        clang.args(arguments).arg("-Qunused-arguments").arg("-o").arg(product);
        let output = clang.arg("-Xlinker").arg(joined("--dependency-file=", list)).output()?;
        let messages = in_users_terms(&String::from_utf8_lossy(&output.stderr), objects);
        if !output.status.success() {
            refusal = Some(messages);
            return Err("the linker failed".into());
        }
        eprint!("{messages}");

        let line = compiler.line;
        let read = depfile::read(list, false);
        let Some(read) = read.filter(|read| !read.iter().any(|file| is_thin_archive(file))) else {
            return Ok(None);
        };
        // The linker's own search path shows only in where it has found files.
        let found_in = read.iter().filter_map(|file| file.parent()).map(PathBuf::from);
        let named = line.linker_values("-L").map(PathBuf::from);
        let folders: BTreeSet<_> =
            named.chain(env::split_paths(&library_path)).chain(found_in).collect();
        let files_of = |name: &std::ffi::OsStr| {
            let exact = name.to_str().and_then(|name| name.strip_prefix(':')).map(Into::into);
            let file = |kind| PathBuf::from(joined("lib", name)).with_added_extension(kind);
            ["so", "a"].map(file).into_iter().chain(exact).collect::<Vec<_>>()
        };
        let names: Vec<_> = line.linker_values("-l").flat_map(files_of).collect();
        Ok(Some(Dependencies::new(read, &Vec::from_iter(folders), &names)))
    });
    refusal.map_or_else(|| product.map(Ok), |messages| Ok(Err(messages)))
}

/// Such an archive only names its members, which the linker reads but does not list.
fn is_thin_archive(path: &Path) -> bool {
    let mut magic = [0; 8];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"!<thin>\n"
}

/// Names sources in place of their objects, and leaves out the tools' own names.
fn in_users_terms(messages: &str, objects: &[Object<'_>]) -> String {
    if messages.contains("undefined reference to `main'") {
        return "the program has no `main`\n".into();
    }
    let is_linker = |(tool, _): &(&str, _)| Path::new(tool).file_stem() == Some("ld".as_ref());
    let lines = messages.lines().filter(|line| !line.contains("linker command failed"));
    let lines = lines.map(|line| line.split_once(": ").filter(is_linker).map_or(line, |it| it.1));
    objects.iter().fold(lines.flat_map(|line| [line, "\n"]).collect(), |text: String, object| {
        text.replace(&*object.path.to_string_lossy(), &shown(&object.origin.path).to_string())
    })
}
