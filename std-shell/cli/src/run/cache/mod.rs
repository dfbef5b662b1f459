//! The build cache, which works much as ccache's direct mode does.
//!
//! A *product* is a file that the compiler or the linker made, stored under the hash of its bytes.
//! An *entry* is stored under the hash of a command. It names that command's product and its
//! [`Dependencies`], and counts only while those are unchanged. Both are written under another name
//! and renamed, and are checked when they are read, so a damaged one is only a miss.
//!
//! Each run holds a shared lock while it builds. Files are removed only under the exclusive lock.

mod dependencies;
pub(super) mod depfile;

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::hash::Hash;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;
use std::{cmp, env};

use rustix::fs::Mode;
use rustix::process::{getegid, geteuid};
use tempfile::TempDir;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

pub(super) use dependencies::{Dependencies, is_uncacheable};
use dependencies::{Memo, Snapshot};

use crate::Error;
use crate::llvm::shown;

const SIZE_VARIABLE: &str = "JITPORT_CACHE_SIZE";
const DEFAULT_SIZE: u64 = 1 << 30;

/// How the name starts of a folder in which a product is being made.
const UNFINISHED: &str = "unfinished-";

pub(super) struct Cache {
    folder: PathBuf,
    kind: Kind,
    memo: Memo,
    has_grown: AtomicBool,
}

enum Kind {
    Lasting {
        lock: File,
        size: u64,
    },
    /// The cache is off or cannot be written, so this run has a folder of its own.
    Temporary(#[expect(dead_code, reason = "removes the folder")] TempDir),
}

/// A product that is open.
pub(super) struct Kept {
    pub(super) file: File,
    /// `None` if it has been removed with a temporary cache.
    pub(super) path: Option<PathBuf>,
}

impl Cache {
    pub(super) fn open(is_wanted: bool) -> Result<Self, Error> {
        let size = match env::var(SIZE_VARIABLE).ok().filter(|size| !size.is_empty()) {
            None => DEFAULT_SIZE,
            Some(size) => parse_size::parse_size(size.trim()).map_err(|_| {
                format!("{SIZE_VARIABLE}={}: expected a size, such as 512MiB", shown(size.as_ref()))
            })?,
        };
        let lasting = || {
            let folder = users_cache_folder()?.join("jitport/run");
            DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
            let folder = folder.canonicalize().ok().filter(|folder| is_private(folder))?;
            rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK).ok()?;
            let lock = File::open(&folder).ok()?;
            lock.lock_shared().ok()?;
            Some((folder, Kind::Lasting { lock, size }))
        };
        let (folder, kind) = match (is_wanted && size > 0).then(lasting).flatten() {
            Some(lasting) => lasting,
            None => {
                let private = Permissions::from_mode(0o700);
                let folder =
                    tempfile::Builder::new().prefix("jitport-").permissions(private).tempdir()?;
                (folder.path().into(), Kind::Temporary(folder))
            }
        };
        Ok(Self { folder, kind, memo: Memo::default(), has_grown: AtomicBool::new(false) })
    }

    /// The product of the command that `key` describes.
    ///
    /// On a miss, `make` writes it to the first path that it is given, and may use the second for a
    /// list of dependencies. If it returns none, the product serves only this run.
    pub(super) fn get(
        &self,
        key: impl Hash,
        make: impl FnOnce(&Path, &Path) -> Result<Option<Dependencies>, Error>,
    ) -> Result<PathBuf, Error> {
        let mut hasher = Xxh3::new();
        (env!("CARGO_PKG_VERSION"), key).hash(&mut hasher);
        let entry = self.folder.join(format!("{:032x}.entry", hasher.digest128()));
        if let Some(product) = self.hit(&entry) {
            return Ok(product);
        }

        self.has_grown.store(true, Relaxed);
        let cannot_write = |error| format!("cannot write to {}: {error}", shown(&self.folder));
        let scratch = TempDir::with_prefix_in(UNFINISHED, &self.folder).map_err(cannot_write)?;
        // The file system's own clock, since that is what it stamps edits with.
        let started = scratch.path().metadata()?.modified()?;
        let [output, list] = ["output", "list"].map(|name| scratch.path().join(name));
        let dependencies = make(&output, &list)?;
        let digest = xxh3_128(&fs::read(&output)?);
        let product = self.product(digest);
        // Another run may have the same product open, and would find it deleted.
        if !is_intact(&product, digest) {
            fs::rename(&output, &product).map_err(cannot_write)?;
        }
        mark_used(&product)?;
        if matches!(self.kind, Kind::Lasting { .. })
            && let Some(snapshot) = dependencies.and_then(|it| it.snapshot(started, &self.folder))
        {
            // Without its entry, the product is only made again.
            let _ =
                fs::write(&list, snapshot.encode(digest)).and_then(|()| fs::rename(&list, &entry));
        }
        Ok(product)
    }

    fn hit(&self, entry: &Path) -> Option<PathBuf> {
        let (snapshot, digest) = Snapshot::decode(&fs::read(entry).ok()?)?;
        let product = self.product(digest);
        (snapshot.still_holds(&self.memo) && is_intact(&product, digest)).then_some(())?;
        mark_used(entry).and(mark_used(&product)).ok().map(|()| product)
    }

    fn product(&self, digest: u128) -> PathBuf {
        self.folder.join(format!("{digest:032x}"))
    }

    /// Opens `product`, and gives up the rest.
    pub(super) fn close_keeping(self, product: &Path) -> io::Result<Kept> {
        let file = File::open(product)?;
        drop(self);
        Ok(Kept { file, path: product.exists().then(|| product.into()) })
    }

    /// Removes what runs that were killed have left, and the least recently used files over `size`.
    /// Files with other names stay, since the folder may be a link to one that has other uses.
    fn evict(&self, size: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for file in self.folder.read_dir()? {
            let (path, about) = file.and_then(|file| Ok((file.path(), file.metadata()?)))?;
            let stem = path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
            let is_hash = stem.len() == 32 && stem.bytes().all(|byte| byte.is_ascii_hexdigit());
            if about.is_dir() && stem.starts_with(UNFINISHED) {
                fs::remove_dir_all(path)?;
            } else if about.is_file() && is_hash {
                files.push((about.modified()?, about.len(), path));
            }
        }
        files.sort_by_key(|file| cmp::Reverse(file.0));
        let mut total = 0;
        files.into_iter().try_for_each(|(_, len, path)| {
            total += len.next_multiple_of(4096);
            if total > size { fs::remove_file(path) } else { Ok(()) }
        })
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        // If another run is building, that one or a later one evicts.
        if let Kind::Lasting { lock, size } = &self.kind
            && *self.has_grown.get_mut()
            && lock.try_lock().is_ok()
        {
            let _ = self.evict(*size);
        }
    }
}

fn users_cache_folder() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    chosen.or_else(|| Some(env::home_dir().filter(|it| it.is_absolute())?.join(".cache")))
}

/// Whether no other user can change `folder`, or replace it from `jitport` or the user's cache folder
/// above it. Whoever can do that chooses the code that runs.
fn is_private(folder: &Path) -> bool {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let has = |about: &Metadata, bit: Mode| about.mode() & bit.bits() != 0;
    // Many systems give each user a group of their own, and let that write.
    let is_shared =
        |about: &Metadata| has(about, Mode::WOTH) || has(about, Mode::WGRP) && about.gid() != group;
    // In a sticky folder, such as `/tmp`, others can add names but cannot replace ours.
    let keeps_names = |about: Metadata| {
        [user, 0].contains(&about.uid()) && (has(&about, Mode::SVTX) || !is_shared(&about))
    };
    folder.metadata().is_ok_and(|about| about.uid() == user && !is_shared(&about))
        && folder.ancestors().skip(1).take(2).all(|above| above.metadata().is_ok_and(keeps_names))
}

fn is_intact(product: &Path, digest: u128) -> bool {
    fs::read(product).is_ok_and(|bytes| xxh3_128(&bytes) == digest)
}

fn mark_used(path: &Path) -> io::Result<()> {
    File::open(path)?.set_modified(SystemTime::now())
}
