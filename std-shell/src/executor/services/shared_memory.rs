//! Slabs that the controller maps too, so that it links straight into them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use jitport_core::Text;
use jitport_core::connection::llvm::WrapperSlabs;
use jitport_core::connection::{PublishError, Publisher, Service, Shutdown};
use jitport_core::platform::{Access, Addr, Pages, PlatformError, Span};
use rustix::fs::{FallocateFlags, Mode, fallocate, ftruncate};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags};
use rustix::shm;

use super::code_pages::CodePages;
use super::perf;
use crate::Os;
use crate::os::lock;
use crate::os::{check_file_size, protection, refused};

macro_rules! name {
    ($suffix:literal) => {
        concat!("__llvm_orc_ExecutorSharedMemoryMapperService_", $suffix)
    };
}

/// LLVM's `ExecutorSharedMemoryMapperService`.
pub(super) struct Mapper(WrapperSlabs<Os, CodePages<SharedPages>>);

impl Mapper {
    pub(super) fn new() -> Self {
        Self(WrapperSlabs::new(&Os, CodePages(SharedPages::default()), 0))
    }

    fn objects(&self) -> &Mutex<BTreeMap<Addr, Object>> {
        &self.0.pages().0.objects
    }

    fn name_of(&self, slab: Span) -> String {
        lock(self.objects())
            .get(&slab.start())
            .map(|object| object.name.0.clone())
            .unwrap_or_default()
    }
}

impl Service<Os> for Mapper {
    fn publish(&self, to: &mut Publisher<'_, Self, Os>) -> Result<(), PublishError<Os>> {
        to.instance(name!("Instance"))?;
        to.function(name!("Reserve"), |this, call| {
            this.0.reserve(call, |slab| (slab.start(), this.name_of(slab)))
        })?;
        to.function(name!("Initialize"), |this, call| this.0.initialize_in_place(call))?;
        to.function(name!("Deinitialize"), |this, call| this.0.deinitialize(call))?;
        to.function(name!("Release"), |this, call| this.0.release(call))
    }

    fn shutdown(&self, shutdown: &Shutdown<'_, Os>) -> Result<(), Text<Os>> {
        // Slabs that running calls keep alive must not keep their names.
        lock(self.objects()).values().for_each(|object| object.name.unlink());
        self.0.shutdown(shutdown)
    }
}

/// Each reservation is a POSIX shared-memory object.
#[derive(Default)]
struct SharedPages {
    objects: Mutex<BTreeMap<Addr, Object>>,
}

struct Object {
    name: Name,
    file: OwnedFd,
}

/// The names that this process has made and not yet unlinked.
static LINKED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// For a process that is about to end, perhaps without shutting its services down.
pub(in crate::executor) fn unlink_names() {
    lock(&LINKED).extract_if(.., |_| true).for_each(|name| _ = shm::unlink(name));
}

/// An object's name. The controller unlinks it too, if it lives.
struct Name(String);

impl Name {
    /// Creates an object under the next name that is free. A dead process may have left some.
    fn create() -> Result<(Self, OwnedFd), PlatformError> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let mut linked = lock(&LINKED);
        loop {
            let name =
                format!("/jitlink_{}_{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
            let flags = shm::OFlags::CREATE | shm::OFlags::EXCL | shm::OFlags::RDWR;
            match shm::open(&name, flags, Mode::RUSR | Mode::WUSR) {
                Err(Errno::EXIST) => {}
                Err(error) => return Err(refused("shm_open")(error)),
                Ok(file) => {
                    linked.insert(name.clone());
                    return Ok((Self(name), file));
                }
            }
        }
    }

    fn unlink(&self) {
        let mut linked = lock(&LINKED);
        if linked.remove(&self.0) {
            let _ = shm::unlink(&self.0);
        }
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        self.unlink();
    }
}

impl SharedPages {
    /// Maps `span` of its object afresh. Unlike `mprotect`, hardened hosts let this add execution.
    ///
    /// # Safety
    ///
    /// `span` is owned, in the sense of [`Pages`].
    unsafe fn remap(&self, span: Span, access: Access, keep: bool) -> Result<(), PlatformError> {
        let objects = lock(&self.objects);
        let (base, object) = objects.range(..=span.start()).next_back().expect("the span is owned");
        let offset = span.start().get() - base.get();
        if !keep {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&object.file, punch, offset, span.len() as u64)
                .map_err(refused("fallocate"))?;
        }
        // The kernel merges neighbours that map one open file, and perf then forgets the names of
        // the functions in them. A file that is opened again does not merge.
        let path = || format!("/proc/self/fd/{}", object.file.as_raw_fd());
        let reopened = (access.contains(Access::EXECUTE) && perf::is_recording())
            .then(|| File::options().read(true).write(true).open(path()).ok())
            .flatten();
        let file = reopened.as_ref().map_or(object.file.as_fd(), AsFd::as_fd);
        let (start, flags) = (span.start().as_ptr(), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the caller's promise.
        unsafe { mm::mmap(start, span.len(), protection(access), flags, file, offset) }
            .map(drop)
            .map_err(refused("mmap"))
    }
}

// SAFETY: the addresses are reservations of `Os`. The controller shares their memory, which is the
// point, and it is trusted.
unsafe impl Pages for SharedPages {
    fn page_size(&self) -> usize {
        Os.page_size()
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        check_file_size(len)?;
        let (name, file) = Name::create()?;
        ftruncate(&file, len as u64).map_err(refused("ftruncate"))?;
        let span = Os.reserve(len)?;
        lock(&self.objects).insert(span.start(), Object { name, file });
        Ok(span)
    }

    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.remap(span, Access::READ_WRITE, false) }
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.remap(span, access, true) }
    }

    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.remap(span, Access::empty(), false) }
    }

    unsafe fn release(&self, span: Span) -> Result<(), PlatformError> {
        lock(&self.objects).remove(&span.start());
        // SAFETY: the caller's promise.
        unsafe { Os.release(span) }
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        // SAFETY: the caller's promise.
        unsafe { Os.sync_instruction_cache(span) }
    }

    fn sync_cores(&self) -> Result<(), PlatformError> {
        Os.sync_cores()
    }
}
