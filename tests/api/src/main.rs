//! Prints a line for each public item of a crate, from rustdoc's JSON.
//!
//! Types are named by the paths that users write, so that moving a file changes no line. The
//! arguments are the crate's file, and then those of the crates whose types it shows.

use std::collections::HashSet;
use std::env;
use std::error::Error;

use public_api::{Builder, PublicApi, PublicItem};

/// Traits that the compiler implements by itself, and that are no part of the promise.
const INCIDENTAL: [&str; 6] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

fn main() -> Result<(), Box<dyn Error>> {
    let read = |json| Builder::from_rustdoc_json(json).omit_blanket_impls(true).build();
    let crates = env::args_os().skip(1).map(read).collect::<Result<Vec<_>, _>>()?;
    let api = crates.first().ok_or("usage: list-api CRATE.json [DEPENDENCY.json...]")?;
    let types = crates.iter().flat_map(PublicApi::items).filter_map(type_declared).collect();
    let trait_impls: HashSet<_> =
        api.items().filter(|item| implemented(item).is_some()).map(PublicItem::id).collect();
    for item in api.items() {
        let line = item.to_string();
        // The trait itself says which methods it has.
        let is_implied = line.contains("fn ")
            && item.parent_id().is_some_and(|parent| trait_impls.contains(&parent));
        if !is_implied && implemented(item).is_none_or(|name| !INCIDENTAL.contains(&&*name)) {
            println!("{}", with_public_paths(&line, &types));
        }
    }
    Ok(())
}

/// The name of the trait, if `item` is an implementation of one.
fn implemented(item: &PublicItem) -> Option<String> {
    let line = item.to_string();
    let (head, _) = line.strip_prefix("impl")?.split_once(" for ")?;
    Some(head.rsplit("::").next()?.into())
}

fn is_in_path(character: char) -> bool {
    character.is_alphanumeric() || "_:".contains(character)
}

/// The path of the type or trait that `item` declares, if it declares one.
fn type_declared(item: &PublicItem) -> Option<String> {
    let line = item.to_string();
    let mut words = line.split(|character| !is_in_path(character));
    words.find(|word| ["enum", "struct", "trait", "type", "union"].contains(word))?;
    Some(words.next()?.trim_end_matches(':').into())
}

/// rustdoc names a type of another crate by the private module that defines it.
fn with_public_paths(line: &str, types: &HashSet<String>) -> String {
    let replace = |piece: &str| {
        let path = piece.trim_end_matches(|character| character == ':' || !is_in_path(character));
        public_path(path, types).map_or(piece.into(), |public| piece.replacen(path, &public, 1))
    };
    line.split_inclusive(|character| !is_in_path(character)).map(replace).collect()
}

/// The type's path in the nearest enclosing module that exports it, or else in the crate.
fn public_path(path: &str, types: &HashSet<String>) -> Option<String> {
    let (mut module, name) = path.rsplit_once("::")?;
    let is_type = name.starts_with(char::is_uppercase) && !module.contains(char::is_uppercase);
    if !(is_type && path.starts_with("jitport")) {
        return None;
    }
    while !types.contains(&format!("{module}::{name}"))
        && let Some((parent, _)) = module.rsplit_once("::")
    {
        module = parent;
    }
    Some(format!("{module}::{name}"))
}
