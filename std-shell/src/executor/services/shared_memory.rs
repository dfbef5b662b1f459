//! Slabs whose contents arrive through shared memory, and not in messages.
//!
//! The controller links into a shared-memory object as long as the slab. The slab itself is private
//! memory, to which each region is copied as it is initialized. Running it from the object would
//! make a forked child share its parent's variables, and lose its code at the parent's release.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use jitport_core::Text;
use jitport_core::connection::sps::Expected;
use jitport_core::connection::{Call, PublishError, Publisher, Reply, Service, Shutdown};
use jitport_core::platform::{Addr, Pages, PlatformError, Span};
use rustix::fs::{Mode, ftruncate};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::shm;

use super::memory::{Manager, Unit};
use crate::Os;
use crate::executor::program::SessionId;
use crate::fork_locks::PerProcess;
use crate::os::{check_file_size, lock, refused};
use crate::tools::bytes_of;

macro_rules! name {
    ($suffix:literal) => {
        concat!("__llvm_orc_ExecutorSharedMemoryMapperService_", $suffix)
    };
}

/// LLVM's `ExecutorSharedMemoryMapperService`.
pub(super) struct Mapper {
    memory: Manager,
    /// Keyed by the base of the slab.
    objects: Mutex<BTreeMap<Addr, Arc<Object>>>,
}

impl Mapper {
    pub(super) fn new(session: SessionId) -> Self {
        Self { memory: Manager::new(session, 0), objects: Mutex::default() }
    }

    fn reserve(&self, call: Call<'_, Os>) -> Reply<Os> {
        let (_instance, len): (Addr, u64) = call.leading_args()?;
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        let object = match (len > 0).then(|| Object::new(len)).transpose() {
            Ok(object) => object,
            Err(error) => return call.reply(Expected::<(), _>(Err(error))),
        };
        self.memory.reserve(call, |slab| {
            let name = object.as_ref().map(|object| object.name.0.clone()).unwrap_or_default();
            lock(&self.objects).extend(object.map(|object| (slab.start(), Arc::new(object))));
            (slab.start(), name)
        })
    }

    fn initialize(&self, call: Call<'_, Os>) -> Reply<Os> {
        let used = RefCell::new(Vec::new());
        let reply = self.memory.slabs.initialize_from(call, &self.memory, |segment| {
            // A segment outside every slab is about to be refused.
            let Some((object, bytes)) = self.source_of(segment) else { return &[] };
            used.borrow_mut().push((object, bytes));
            // SAFETY: `used` keeps the mapping, and the controller has finished writing there.
            without_trailing_zeros(unsafe { bytes_of(bytes) })
        });
        for (_object, bytes) in used.into_inner() {
            let pages = bytes.round_in(Os.page_size()).unwrap_or_default();
            // SAFETY: the pages are the object's, and have been copied. If this is refused they
            // only go on taking memory.
            let _ =
                unsafe { mm::madvise(pages.start().as_ptr(), pages.len(), Advice::LinuxRemove) };
        }
        reply
    }

    /// Where the controller has written the content of `segment`.
    fn source_of(&self, segment: Span) -> Option<(Arc<Object>, Span)> {
        let objects = lock(&self.objects);
        let (base, object) = objects.range(..=segment.start()).next_back()?;
        let start = object.view.start().get().checked_add(segment.start().get() - base.get())?;
        let bytes = Span::new(Addr::new(start), segment.len())?;
        (!bytes.is_empty() && object.view.covers(bytes)).then(|| (Arc::clone(object), bytes))
    }

    fn release(&self, call: Call<'_, Os>) -> Reply<Os> {
        let mut bases = self.memory.slabs.addresses(&call)?.to_vec();
        // LLVM 19 and 20 release the place of a failed link, where later ones deinitialize it.
        bases.retain(|&base| {
            lock(&self.objects).remove(&base).is_some() || !self.memory.is_abandoned(base)
        });
        self.memory.free_listed(&call, Unit::Slab, &bases)
    }
}

impl Service<Os> for Mapper {
    fn publish(&self, to: &mut Publisher<'_, Self, Os>) -> Result<(), PublishError<Os>> {
        to.instance(name!("Instance"))?;
        to.function(name!("Reserve"), Self::reserve)?;
        to.function(name!("Initialize"), Self::initialize)?;
        to.function(name!("Deinitialize"), |this, call| this.memory.free(call, Unit::Region))?;
        to.function(name!("Release"), Self::release)
    }

    fn shutdown(&self, shutdown: &Shutdown<'_, Os>) -> Result<(), Text<Os>> {
        // A call that still runs may keep an object alive, so the names are unlinked here.
        std::mem::take(&mut *lock(&self.objects)).values().for_each(|object| object.name.unlink());
        self.memory.shutdown(shutdown)
    }
}

/// Zeros at the end of a segment need no copy, and so take no memory until they are used.
fn without_trailing_zeros(bytes: &[u8]) -> &[u8] {
    static ZEROS: [u8; 1024] = [0; 1024];
    let zeros = bytes.rchunks(ZEROS.len()).take_while(|chunk| **chunk == ZEROS[..chunk.len()]);
    &bytes[..bytes.len() - zeros.map(<[u8]>::len).sum::<usize>()]
}

/// A POSIX shared-memory object. It is held by a mapping, since the program may close descriptors.
struct Object {
    name: Name,
    view: Span,
}

impl Object {
    fn new(len: usize) -> Result<Self, PlatformError> {
        let len = len.checked_next_multiple_of(Os.page_size());
        let len = len.ok_or_else(|| refused("mmap")(Errno::NOMEM))?;
        check_file_size(len)?;
        let (name, file) = Name::create()?;
        ftruncate(&file, len as u64).map_err(refused("ftruncate"))?;
        // Only through a writable mapping can pages be removed.
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, and the advice changes no contents.
        let start = unsafe {
            let start = mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0);
            start.inspect(|&start| _ = mm::madvise(start, len, Advice::LinuxDontDump))
        };
        let view = Span::new(Addr::from_ptr(start.map_err(refused("mmap"))?), len);
        Ok(Self { name, view: view.expect("a mapping does not wrap around") })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's.
        let _ = unsafe { mm::munmap(self.view.start().as_ptr(), self.view.len()) };
    }
}

/// The names that this process has made and not yet unlinked. A forked child has none of them.
static LINKED: PerProcess<BTreeSet<String>> = PerProcess::for_static(BTreeSet::new());

/// Unlinks every name, in a process that is about to end, perhaps without shutting its services down.
pub(in crate::executor) fn unlink_names() {
    LINKED.lock().extract_if(.., |_| true).for_each(|name| _ = shm::unlink(name));
}

/// An object's name. The controller also unlinks it, unless it has died.
struct Name(String);

impl Name {
    /// Creates an object under the next name that is free. A dead process may have left some.
    fn create() -> Result<(Self, OwnedFd), PlatformError> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let mut linked = LINKED.lock();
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
        let mut linked = LINKED.lock();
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
