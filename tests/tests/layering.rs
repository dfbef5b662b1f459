//! No top-level modules of a shipped crate import each other in a cycle. Inside one, types that
//! belong together may name each other.
//!
//! A name counts for the module that defines it, whichever re-exports it. What a module's children
//! import counts as its own. Every platform's code is read, and tests are not.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::buffer::{Cursor, TokenBuffer};
use syn::parse::Parser;
use syn::visit::{self, Visit};
use syn::{Block, ItemMod, ItemUse, Macro, UseTree};

const CRATES: [&str; 5] = ["core", "ffi", "std-shell", "std-shell/cli", "std-shell/cranelift"];

/// The segments of a path. Those of a module start with `crate`.
type Route = Vec<String>;

/// The paths that each module mentions, with the name that each is imported as.
#[derive(Default)]
struct Source {
    modules: BTreeMap<Route, Vec<(Route, Option<String>)>>,
    current: Route,
}

impl Source {
    fn read(&mut self, path: &Path) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        if path.is_dir() && name != "bin" {
            self.inside(if self.current.is_empty() { "crate" } else { name }, |source| {
                fs::read_dir(path).unwrap().for_each(|entry| source.read(&entry.unwrap().path()));
            });
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let file = syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap();
            match name {
                "lib" | "main" | "mod" => self.visit_file(&file),
                _ => self.inside(name, |source| source.visit_file(&file)),
            }
        }
    }

    fn inside(&mut self, module: &str, read: impl FnOnce(&mut Self)) {
        if module != "tests" {
            self.current.push(module.into());
            self.modules.entry(self.current.clone()).or_default();
            read(self);
            self.current.pop();
        }
    }

    fn mention(&mut self, route: Route, name: Option<String>) {
        self.modules.get_mut(&self.current).unwrap().push((route, name));
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |last: &syn::Ident| [prefix, &[last.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.import(&with(&path.ident), &path.tree),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.import(prefix, tree)),
            UseTree::Name(one) => self.mention(with(&one.ident), Some(one.ident.to_string())),
            UseTree::Rename(one) => self.mention(with(&one.ident), Some(one.rename.to_string())),
            UseTree::Glob(_) => self.mention(prefix.to_vec(), None),
        }
    }

    /// Reads whichever parts of a macro's input are Rust, such as the arms of `cfg_select!`.
    fn expand(&mut self, mut tokens: Cursor<'_>) {
        if let Ok(statements) = Block::parse_within.parse2(tokens.token_stream()) {
            return statements.iter().for_each(|statement| self.visit_stmt(statement));
        }
        while let Some((_, rest)) = tokens.token_tree() {
            tokens.any_group().into_iter().for_each(|(group, ..)| self.expand(group));
            tokens = rest;
        }
    }

    /// The modules that define what `route` names in `module`: one for each platform's import.
    fn definers(&self, module: &[String], route: &[String]) -> Vec<Route> {
        let Some((first, rest)) = route.split_first() else { return vec![module.to_vec()] };
        let next = match first.as_str() {
            "crate" => module[..1].to_vec(),
            "super" => module[..module.len() - 1].to_vec(),
            "self" => module.to_vec(),
            _ => [module, &route[..1]].concat(),
        };
        if self.modules.contains_key(&next) {
            return self.definers(&next, rest);
        }
        // What starts with its own name is another crate's.
        let imports = self.modules[module].iter().filter(|(from, _)| from[0] != *first);
        let imports = imports.filter(|(_, name)| name.as_ref() == Some(first));
        let found: Vec<_> =
            imports.flat_map(|(from, _)| self.definers(module, &[from, rest].concat())).collect();
        if found.is_empty() { vec![module.to_vec()] } else { found }
    }

    /// The imports between top-level modules that are part of a cycle, or lead from one to another.
    fn cycles(&self) -> Vec<String> {
        let mut edges = BTreeSet::new();
        for (user, mentions) in &self.modules {
            for definer in mentions.iter().flat_map(|(route, _)| self.definers(user, route)) {
                if let (Some(from), Some(to)) = (user.get(1), definer.get(1))
                    && from != to
                {
                    edges.insert((from.clone(), to.clone()));
                }
            }
        }
        assert!(!edges.is_empty(), "no import was understood");
        loop {
            let (users, used): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            let before = edges.len();
            edges.retain(|(from, to)| used.contains(from) && users.contains(to));
            if edges.len() == before {
                return edges.iter().map(|(from, to)| format!("{from} -> {to}")).collect();
            }
        }
    }
}

impl Visit<'_> for Source {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.inside(&item.ident.to_string(), |source| visit::visit_item_mod(source, item));
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.import(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 && path.leading_colon.is_none() {
            self.mention(path.segments.iter().map(|one| one.ident.to_string()).collect(), None);
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &Macro) {
        self.expand(TokenBuffer::new2(call.tokens.clone()).begin());
    }
}

#[test]
fn no_top_level_modules_import_each_other_in_a_cycle() {
    for name in CRATES {
        let mut source = Source::default();
        source.read(&Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(name).join("src"));
        let cycles = source.cycles();
        assert!(cycles.is_empty(), "{name} has a cycle among:\n{}", cycles.join("\n"));
    }
}
