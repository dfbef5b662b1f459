//! What a product depends on: the files that were read, and the files that were not found.
//!
//! The second kind matters as much as the first. A new header that comes earlier in the search path,
//! or that `__has_include` asks about, changes the product while every file that was read stays the
//! same. No tool lists those, so each name is tried in each folder that may have been searched.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use jitport::Os;
use jitport::connection::sps;
use xxhash_rust::xxh3::xxh3_128;

/// Text that makes a product depend on the time, or on a file that the compiler does not list.
const UNCACHEABLE: [&str; 5] = ["__DATE__", "__TIME__", "__TIMESTAMP__", ".incbin", ".include "];

pub(in crate::run) struct Dependencies {
    read: BTreeSet<PathBuf>,
    /// Where a file would have been found, had it existed.
    candidates: BTreeSet<PathBuf>,
}

/// Dependencies as they were when their product was made.
pub(super) struct Snapshot {
    read: Vec<(PathBuf, u128)>,
    absent: Vec<PathBuf>,
}

/// What this run has found of files, since most headers serve many sources.
#[derive(Default)]
pub(super) struct Memo {
    digests: Mutex<HashMap<PathBuf, Option<u128>>>,
    exists: Mutex<HashMap<PathBuf, bool>>,
}

impl Dependencies {
    /// The files that were `read`, by a tool that looked for `names` in `folders`.
    pub(in crate::run) fn new(read: Vec<PathBuf>, folders: &[PathBuf], names: &[PathBuf]) -> Self {
        let places = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
        Self { read: read.into_iter().collect(), candidates: places.collect() }
    }

    /// The same for a compiler that searches `folders`. `None` if its product cannot be reused.
    pub(in crate::run) fn of_source(read: Vec<PathBuf>, folders: &[PathBuf]) -> Option<Self> {
        let (mut names, mut beside, mut searched) = (BTreeSet::new(), Vec::new(), folders.to_vec());
        for path in &read {
            let text = fs::read(path).ok()?;
            let text = String::from_utf8_lossy(&text);
            if is_uncacheable(&text) {
                return None;
            }
            // A name in quotes is first looked for beside the file that has it.
            beside.extend(operands(&text, '"', '"').map(|name| path.with_file_name("").join(name)));
            searched.extend(includes_by_macro(&text).then(|| path.with_file_name("")));
            names
                .extend(operands(&text, '"', '"').chain(operands(&text, '<', '>')).map(Into::into));
            // These also cover a name that a macro makes.
            let relative = folders.iter().filter_map(|folder| path.strip_prefix(folder).ok());
            names.extend(relative.filter(|name| name.is_relative()).map(Path::to_owned));
        }
        let mut dependencies = Self::new(read, &searched, &Vec::from_iter(names));
        dependencies.candidates.extend(beside);
        Some(dependencies)
    }

    pub(in crate::run) fn also_reading(mut self, files: impl Iterator<Item = PathBuf>) -> Self {
        self.read.extend(files);
        self
    }

    /// `None` if a file has changed since the tool `started`, which may have seen either version.
    /// Files in `cache` are left out, since their names tell their contents.
    pub(super) fn snapshot(self, started: SystemTime, cache: &Path) -> Option<Snapshot> {
        let is_old = |path: &Path| {
            [path.metadata(), path.symlink_metadata()].into_iter().flatten().all(|about| {
                about.is_dir() || latest_change(about.ctime(), about.ctime_nsec()) < started
            })
        };
        let mut absent = BTreeSet::new();
        for candidate in &self.candidates {
            // One absent folder stands for all that it could hold.
            let missing = candidate.ancestors().take_while(|it| !is_present(it)).last();
            absent.extend(missing.map(Path::to_owned));
            (missing.is_some() || is_old(candidate)).then_some(())?;
        }
        let read = self.read.into_iter().filter(|path| !path.starts_with(cache)).map(|path| {
            let digest = digest_of(&path).filter(|_| is_old(&path))?;
            Some((path, digest))
        });
        Some(Snapshot { read: read.collect::<Option<_>>()?, absent: absent.into_iter().collect() })
    }
}

/// The latest time that a file's stamp may stand for. Some file systems round down to even seconds.
fn latest_change(seconds: i64, nanoseconds: i64) -> SystemTime {
    let rounding = Duration::from_secs(if nanoseconds == 0 { 2 } else { 0 });
    SystemTime::UNIX_EPOCH + Duration::new(seconds as u64, nanoseconds as u32) + rounding
}

/// Whether a directive such as `#include CONFIG_HEADER` leaves the name to a macro.
fn includes_by_macro(text: &str) -> bool {
    let directives = text.lines().filter_map(|line| line.trim_start().strip_prefix('#'));
    let mut operands = directives.filter_map(|it| it.trim_start().strip_prefix("include"));
    operands.any(|operand| !operand.contains(['"', '<']))
}

pub(in crate::run) fn is_uncacheable(text: &str) -> bool {
    UNCACHEABLE.iter().any(|word| text.contains(word))
}

/// What may be the names of files, between `open` and `close`. Too many do no harm, so this does not
/// parse: it takes any line that speaks of including, whether a directive, a test or a macro.
fn operands(text: &str, open: char, close: char) -> impl Iterator<Item = &str> {
    let words = ["include", "INCLUDE", "embed", "import"];
    let lines = text.lines().filter(move |line| words.iter().any(|word| line.contains(word)));
    lines
        .flat_map(move |line| line.split(open).skip(1).filter_map(move |it| it.split(close).next()))
}

fn is_present(path: &Path) -> bool {
    path.as_os_str().is_empty() || path.exists()
}

/// A pipe or a device has none, as reading it again would not give the same bytes.
fn digest_of(path: &Path) -> Option<u128> {
    path.is_file().then(|| fs::read(path).ok()).flatten().map(|bytes| xxh3_128(&bytes))
}

type Encoded<'a> = ((u64, u64), Vec<(&'a [u8], (u64, u64))>, Vec<&'a [u8]>);

impl Snapshot {
    pub(super) fn still_holds(&self, memo: &Memo) -> bool {
        fn recall<T: Copy>(
            memo: &Mutex<HashMap<PathBuf, T>>,
            path: &Path,
            find: fn(&Path) -> T,
        ) -> T {
            let mut memo = memo.lock().expect("no holder panics");
            memo.get(path)
                .copied()
                .unwrap_or_else(|| *memo.entry(path.into()).or_insert(find(path)))
        }
        self.read
            .iter()
            .all(|(path, digest)| recall(&memo.digests, path, digest_of) == Some(*digest))
            && !self.absent.iter().any(|path| recall(&memo.exists, path, is_present))
    }

    /// The bytes of an entry for the product with this digest: SPS, and then the hash of that.
    pub(super) fn encode(&self, product: u128) -> Vec<u8> {
        let halves = |digest: u128| (digest as u64, (digest >> 64) as u64);
        let read = self.read.iter().map(|(path, it)| (path.as_os_str().as_bytes(), halves(*it)));
        let absent = self.absent.iter().map(|path| path.as_os_str().as_bytes());
        let entry: Encoded = (halves(product), read.collect(), absent.collect());
        let bytes = sps::encode(&Os, &entry).map(|bytes| bytes.to_vec()).unwrap_or_default();
        [&bytes[..], &xxh3_128(&bytes).to_le_bytes()].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, u128)> {
        let (bytes, hash) = bytes.split_last_chunk()?;
        (xxh3_128(bytes).to_le_bytes() == *hash).then_some(())?;
        let (product, read, absent): Encoded = sps::decode_exact(bytes).ok()?;
        let whole = |(low, high)| u128::from(high) << 64 | u128::from(low);
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let read = read.into_iter().map(|(bytes, digest)| (path(bytes), whole(digest))).collect();
        Some((Self { read, absent: absent.into_iter().map(path).collect() }, whole(product)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_recorded_only_if_it_was_changed_before_the_tool_started() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let about = file.path().metadata().unwrap();
        let is_recorded = |started| {
            let dependencies = Dependencies::new(vec![file.path().into()], &[], &[]);
            dependencies.snapshot(started, "cache".as_ref()).is_some()
        };
        let changed = latest_change(about.ctime(), about.ctime_nsec());
        assert!(!is_recorded(changed) && is_recorded(changed + Duration::from_nanos(1)));
        assert!(latest_change(10, 0) > latest_change(11, 999_999_999));
    }
}
