//! Makes each Rust example in the manual a doctest. The tests of the C library compile those in C.

#![cfg(any(test, doctest))]

macro_rules! with_examples {
    ($($name:ident: $path:literal,)*) => {
        $(#[doc = include_str!(concat!("../../../", $path))] mod $name {})*
        #[cfg(test)]
        const WITH_EXAMPLES: &[&str] = &[$($path),*];
    };
}

with_examples! {
    readme: "README.md",
    code_memory: "docs/code-memory.md",
    controller: "docs/controller.md",
    cranelift: "docs/cranelift.md",
    debugging: "docs/debugging.md",
    deoptimization: "docs/deoptimization.md",
    device_handlers: "docs/device-handlers.md",
    devices: "docs/devices.md",
    embedding: "docs/embedding.md",
    from_cranelift_jit: "docs/from-cranelift-jit.md",
    gpus: "docs/gpus.md",
    isolated: "docs/isolated.md",
    patching: "docs/patching.md",
    porting: "docs/porting.md",
    rings: "docs/rings.md",
    runtime: "docs/runtime.md",
    traps: "docs/traps.md",
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::{Path, PathBuf};

    fn root() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
    }

    /// Each page's path in the repository, and its text.
    fn pages() -> impl Iterator<Item = (String, String)> {
        let names =
            fs::read_dir(root().join("docs")).unwrap().map(|page| page.unwrap().file_name());
        let paths =
            names.map(|name| format!("docs/{}", name.display())).chain(["README.md".into()]);
        paths.filter(|path| path.ends_with(".md")).map(|path| {
            let text = fs::read_to_string(root().join(&path)).unwrap();
            (path, text)
        })
    }

    #[test]
    fn no_rust_example_is_left_out() {
        // The tutorial's steps make one program, which the tests of jitport-cranelift run.
        for (path, text) in pages().filter(|(path, _)| path != "docs/tutorial.md") {
            assert_eq!(text.contains("```rust"), super::WITH_EXAMPLES.contains(&&*path), "{path}");
            assert!(!text.contains("```rust,ignore"), "{path}");
        }
    }

    #[test]
    fn the_readme_names_every_page() {
        let readme = fs::read_to_string(root().join("README.md")).unwrap();
        let (_, table) = readme.split_once("## Manual").unwrap();
        for (path, _) in pages().filter(|(path, _)| path != "README.md") {
            assert!(table.contains(&format!("]({path})")), "{path}");
        }
    }

    #[test]
    fn every_link_leads_to_a_file_and_its_heading() {
        for (path, text) in pages() {
            let prose: String = text.split("```").step_by(2).collect();
            let links = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
            for link in links.filter(|link| !link.contains("://")) {
                let (file, heading) = link.split_once('#').unwrap_or((link, ""));
                let page = root().join(&path);
                let target = if file.is_empty() { page } else { page.with_file_name(file) };
                assert!(target.exists(), "{path} links to {link}");
                let has_heading = || anchors(&target).iter().any(|anchor| anchor == heading);
                assert!(heading.is_empty() || has_heading(), "{path} links to {link}");
            }
        }
    }

    fn anchors(page: &Path) -> Vec<String> {
        let anchor = |heading: &str| {
            let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            words.replace(|one: char| !one.is_alphanumeric() && !"-_".contains(one), "")
        };
        let text = fs::read_to_string(page).unwrap();
        text.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
    }
}
