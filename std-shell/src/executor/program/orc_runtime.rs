//! Makes programs under LLVM's ORC runtime start and end as native ones do.
//!
//! The runtime calls `main` without an environment, never runs what `atexit` registers, and runs no
//! destructor at a call of `exit`. The controller binds programs to the runtime's functions without
//! asking the executor, so interposers cannot help. But the runtime's calls to the controller pass
//! through the executor, which intercepts two of them:
//!
//! - When the runtime looks up the `main` that it was asked to run, it gets a wrapper around that.
//! - When it first asks for a library's initializers, its `atexit` and `__cxa_atexit` are
//!   hot-patched with jumps to ours. LLVM 19's runtime asks in another form, and is not patched.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use jitport_core::Bytes;
use jitport_core::connection::sps::{self, Expected, Seq};
use jitport_core::connection::{CallError, Peer};
use jitport_core::platform::{Access, Addr, Pages, PlatformError, Span};
use rustix::mm::{self, MremapFlags};

use super::handlers::{self, Kind};
use super::{
    CurrentCall, SessionId, registrars, segment_at, segments_of_region, session_of, start,
    with_current_call,
};
use crate::Os;
use crate::diagnostics::log_error;
use crate::executor::recovery;
use crate::fork_locks::locked;
use crate::os::{lock, refused};

/// The controller, wrapped so that the runtime's calls to it are intercepted.
#[repr(transparent)]
pub(in crate::executor) struct InterceptedPeer<P>(P);

impl<P> InterceptedPeer<P> {
    pub(in crate::executor) fn new(peer: &P) -> &Self {
        // SAFETY: the type is transparent.
        unsafe { &*std::ptr::from_ref(peer).cast() }
    }
}

impl<P: Peer<Os>> Peer<Os> for InterceptedPeer<P> {
    fn platform(&self) -> &Os {
        &Os
    }

    fn call(&self, tag: Addr, args: &[u8]) -> Result<Bytes<Os>, CallError<Os>> {
        crate::executor::process::share_mask();
        let adopted = recovery::adopted();
        let answer = self.0.call(tag, args)?;
        if let Ok(library) = sps::decode_exact::<Addr>(args) {
            recovery::note_link(adopted, is_error(&answer));
            note_initializers(&self.0, tag, library, &answer);
        } else if let Some(main) =
            with_current_call(|running| replace_main(running, args, &answer)).flatten()
        {
            return Ok(sps::encode(&Os, &Expected::<_, &str>(Ok(main)))?);
        }
        Ok(answer)
    }
}

/// If `args` look up the entry point that the current call has asked the runtime to run, returns
/// the wrapper to answer with.
fn replace_main(running: &CurrentCall<'_>, args: &[u8], answer: &[u8]) -> Option<Addr> {
    let (library, name): (Addr, &[u8]) = sps::decode_exact(args).ok()?;
    let (_library, entry, _argv): (&[u8], &[u8], Seq<&[u8]>) =
        sps::decode_exact(running.args).ok()?;
    let main = address_in(answer)?.filter(|_| name == entry)?;
    // Only the first look-up is the runtime's. The program's own `dlsym` gets the real address.
    running.entry.get().is_none().then(|| {
        running.entry.set(Some((library, main)));
        Addr::from_ptr(start::main_wrapper as *const ())
    })
}

fn is_error(answer: &[u8]) -> bool {
    matches!(sps::decode_exact::<Expected<(), &[u8]>>(answer), Ok(Expected(Err(_))))
}

/// The address, if the look-up found one. The outer `None` means that `answer` has another form.
fn address_in(answer: &[u8]) -> Option<Option<Addr>> {
    Some(sps::decode_exact::<Expected<Addr, &[u8]>>(answer).ok()?.0.ok())
}

/// A runtime that is loaded.
#[derive(Debug)]
pub(super) struct Runtime {
    /// The serial number of its region, which tells it from a runtime that is loaded later.
    serial: u64,
    /// Its `__cxa_atexit`, and the bytes that the jump replaced.
    cxa_atexit: Option<(Addr, Jump)>,
}

/// The libraries that the runtime has open. Each has the id of the handler that removes its entry
/// if its memory is freed, and whether it was the first that the runtime opened.
static OPEN: Mutex<BTreeMap<(SessionId, Addr), (u64, bool)>> = Mutex::new(BTreeMap::new());

/// Patches the runtime if `answer` replies to its request for initializers, which have yet to run.
/// Such a reply lists libraries, each with those that it depends on.
fn note_initializers(controller: &impl Peer<Os>, tag: Addr, library: Addr, answer: &[u8]) {
    type Dependencies<'a> = Expected<Seq<'a, (Addr, Seq<'a, Addr>)>, &'a [u8]>;
    let Ok(Expected(Ok(libraries))) = sps::decode_exact::<Dependencies>(answer) else { return };
    let libraries = libraries.map(|(library, _)| library);
    let is_listed = libraries.clone().any(|listed| listed == library);
    let Some(segment) = segment_at(tag).filter(|_| is_listed) else { return };
    with_current_call(|running| {
        let session = running.session;
        let mut runtime = lock(&session.runtime);
        let mut outcome = Ok(());
        let is_first = runtime.as_ref().is_none_or(|known| known.serial != segment.serial);
        if is_first {
            let mut cxa_atexit = None;
            if let Some([atexit, function]) =
                find_registrars(controller, tag, segment.key, libraries)
            {
                // SAFETY: the runtime's functions have these contracts, and are long enough.
                unsafe {
                    outcome = overwrite(atexit, jump_to(registrars::atexit as _));
                    cxa_atexit = Some((function, function.as_ptr::<Jump>().read()));
                }
            }
            *runtime = Some(Runtime { serial: segment.serial, cxa_atexit });
        }
        if let Some(cxa_atexit) = runtime.as_ref().and_then(|runtime| runtime.cxa_atexit) {
            outcome = outcome.and_then(|()| watch(session.id, library, is_first, cxa_atexit));
        }
        outcome.unwrap_or_else(|error| {
            log_error(format_args!("cannot take over the ORC runtime's exit handlers: {error}"));
        });
    });
}

/// Asks the controller for the runtime's `atexit` and `__cxa_atexit`.
fn find_registrars(
    controller: &impl Peer<Os>,
    initializers_tag: Addr,
    region: Addr,
    mut libraries: impl Iterator<Item = Addr>,
) -> Option<[Addr; 2]> {
    let tag = CAN_JUMP.then(|| look_up_tag(initializers_tag, region))??;
    let look_up = |library: Addr, name: &str| {
        address_in(&controller.call(tag, &sps::encode(&Os, &(library, name)).ok()?).ok()?)?
    };
    libraries.find_map(|library| {
        let atexit = look_up(library, "__orc_rt_elfnix_atexit")?;
        Some([atexit, look_up(library, "__orc_rt_elfnix_cxa_atexit")?])
    })
}

/// The tag with which the runtime in `region` looks symbols up.
///
/// It is one of the two bytes beside the tag for initializers, depending on the compiler. The other
/// may be the tag for reoptimizing, whose handler would abort the controller if it got a look-up.
/// The runtime never uses that one, so only the right one has an entry in its global offset table.
fn look_up_tag(initializers_tag: Addr, region: Addr) -> Option<Addr> {
    let spans = segments_of_region(region).into_iter().filter_map(|it| it.span.round_in(8));
    let spans = spans.filter(|&span| Os.permits(span, Access::READ));
    let places = spans.flat_map(|span| (span.start().get()..span.end().get()).step_by(8));
    // SAFETY: each place is aligned and readable, and stays while the runtime is calling.
    let mut words = places.map(|at| unsafe { Addr::new(at).as_ptr::<u64>().read_volatile() });
    words.find(|word| word.abs_diff(initializers_tag.get()) == 1).map(Addr::new)
}

/// Has the runtime call [`closed`] when it closes `library`. That takes the runtime's own
/// `__cxa_atexit`, so the patch is lifted for one call.
fn watch(
    session: SessionId,
    library: Addr,
    is_first: bool,
    (cxa_atexit, original): (Addr, Jump),
) -> Result<(), PlatformError> {
    type CxaAtexit =
        unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, *mut c_void) -> c_int;
    let key = (session, library);
    if locked(&OPEN, |open| open.contains_key(&key)) {
        return Ok(());
    }
    let forget = move || _ = locked(&OPEN, |open| open.remove(&key));
    let handler = handlers::add(session, Kind::Undo, library, [Addr::NULL; 3], forget);
    locked(&OPEN, |open| open.insert(key, (handler, is_first)));
    // SAFETY: the function is unpatched while it is called, and the library is the runtime's.
    unsafe {
        overwrite(cxa_atexit, original)?;
        let register = std::mem::transmute::<*mut u8, CxaAtexit>(cxa_atexit.as_ptr());
        register(closed, library.as_ptr(), library.as_ptr());
        overwrite(cxa_atexit, jump_to(registrars::cxa_atexit as _))
    }
}

/// Runs a library's exit handlers. `atexit` names no library, so its handlers count as those of the
/// first library, which is the program.
extern "C" fn closed(library: *mut c_void) {
    let library = Addr::from_ptr(library);
    let Some(session) = session_of(&[library]) else { return };
    let Some((handler, is_first)) = locked(&OPEN, |open| open.remove(&(session, library))) else {
        return;
    };
    handlers::remove(handler);
    handlers::run(|handler| {
        let belongs = handler.library == library || is_first && handler.library.is_null();
        handler.session == session && belongs
    });
}

const CAN_JUMP: bool = cfg!(all(target_arch = "x86_64", target_env = "gnu"));

type Jump = [u8; 14];

/// `jmp *0(%rip)`, and the address that it reads.
pub(in crate::executor) fn jump_to(function: *const ()) -> Jump {
    let mut jump = [0xff, 0x25, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    jump[6..].copy_from_slice(&Addr::from_ptr(function).get().to_le_bytes());
    jump
}

/// Patches code by replacing its pages with changed copies. They cannot be made writable instead:
/// other threads may be running them, and a hardened host would not make them executable again.
///
/// # Safety
///
/// `code` is the start of a JIT'd function, which `bytes` may replace.
unsafe fn overwrite(code: Addr, bytes: Jump) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise.
    if unsafe { code.as_ptr::<Jump>().read() } == bytes {
        return Ok(());
    }
    let pages = Span::new(code, bytes.len()).and_then(|span| span.round_out(Os.page_size()));
    let pages = pages.expect("a function does not wrap around");
    let (copy, len) = (Os.reserve(pages.len())?, pages.len());
    // SAFETY: the copy is new. It replaces pages of the function's segment with the same code.
    unsafe {
        let replace = || {
            let (start, target) = (copy.start().as_ptr::<u8>(), pages.start().as_ptr::<u8>());
            Os.commit(copy)?;
            start.copy_from(target, len);
            start.add((code.get() - pages.start().get()) as usize).cast::<Jump>().write(bytes);
            Os.protect(copy, Access::READ_EXECUTE)?;
            mm::mremap_fixed(start.cast(), len, len, MremapFlags::MAYMOVE, target.cast())
                .map_err(refused("mremap"))
        };
        replace().map(drop).inspect_err(|_| _ = Os.release(copy))
    }
}
