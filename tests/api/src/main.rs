//! Prints a line for each public item in the rustdoc JSON file that it is given.

use std::collections::HashSet;
use std::env;
use std::error::Error;

use public_api::{Builder, PublicItem};

/// Traits that the compiler implements by itself, and that are no part of the promise.
const INCIDENTAL: [&str; 6] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

fn main() -> Result<(), Box<dyn Error>> {
    let json = env::args_os().nth(1).ok_or("usage: list-api FILE.json")?;
    let api = Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let trait_impls: HashSet<_> =
        api.items().filter(|item| implemented(item).is_some()).map(PublicItem::id).collect();
    for item in api.items() {
        let line = item.to_string();
        // The trait itself says which methods it has.
        let is_implied = line.contains("fn ")
            && item.parent_id().is_some_and(|parent| trait_impls.contains(&parent));
        if !is_implied && implemented(item).is_none_or(|name| !INCIDENTAL.contains(&&*name)) {
            println!("{line}");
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
