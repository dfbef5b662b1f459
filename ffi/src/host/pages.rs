//! The core's platform, over the table of callbacks.

use core::ffi::{c_int, c_void};
use core::ptr;
use core::time::Duration;

use jitport_core::platform::{
    Access, Addr, Doorbell, Lanes, Pages, Platform, PlatformError, Records, SecondView, Span,
    SpinLock, Views, WriteSwitch,
};

use super::table::table;
use super::{checked, nanoseconds};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Host;

pub(crate) const HOST: Host = Host;

type Result<T = ()> = core::result::Result<T, PlatformError>;

/// # Safety
///
/// `span` is as the callback's documentation says.
unsafe fn call_with_span(
    call: &'static str,
    callback: Option<unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> c_int>,
    span: Span,
) -> Result {
    // SAFETY: C3, and the caller's promise.
    checked(
        call,
        callback.map(|f| unsafe { f(table().context, span.start().as_ptr(), span.len()) }),
    )
}

// SAFETY: C3. The table's documentation repeats this trait's.
unsafe impl Pages for Host {
    fn page_size(&self) -> usize {
        table().page_size
    }

    fn reserve(&self, len: usize) -> Result<Span> {
        let (table, mut start) = (table(), ptr::null_mut());
        // SAFETY: C3.
        checked("reserve", table.reserve.map(|f| unsafe { f(table.context, len, &mut start) }))?;
        let is_a_page = !start.is_null() && start.addr().is_multiple_of(table.page_size);
        let span = Span::new(Addr::from_ptr(start), len).filter(|_| is_a_page);
        const EINVAL: i32 = 22;
        span.ok_or(PlatformError::new("reserve", EINVAL, "its result is not the start of a page"))
    }

    fn reserving_is_free(&self) -> bool {
        table().reserving_takes_memory == 0
    }

    unsafe fn commit(&self, span: Span) -> Result {
        // SAFETY: the caller's promise.
        unsafe { call_with_span("commit", table().commit, span) }
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result {
        let (table, start, access) = (table(), span.start().as_ptr(), access.bits().into());
        // SAFETY: C3, and the caller's promise.
        let code = table.protect.map(|f| unsafe { f(table.context, start, span.len(), access) });
        checked("protect", code)
    }

    unsafe fn discard(&self, span: Span) -> Result {
        // SAFETY: the caller's promise.
        unsafe { call_with_span("discard", table().discard, span) }
    }

    unsafe fn release(&self, span: Span) -> Result {
        // SAFETY: the caller's promise.
        unsafe { call_with_span("release", table().release, span) }
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        if let Some(sync) = table().sync_instruction_cache {
            // SAFETY: C3.
            unsafe { sync(table().context, span.start().as_ptr(), span.len()) }
        }
    }

    fn sync_cores(&self) -> Result {
        // SAFETY: C3.
        let code = table().sync_cores.map_or(0, |sync| unsafe { sync(table().context) });
        checked("sync_cores", Some(code))
    }
}

// SAFETY: there is one table, and one `RECORDS`.
unsafe impl Platform for Host {
    type Lock<T: Send> = SpinLock<T>;

    unsafe fn records(&self) -> &SpinLock<Records> {
        static RECORDS: SpinLock<Records> = SpinLock::new(Records::new());
        &RECORDS
    }
}

// SAFETY: C3. Nothing forks, so no part of a file is wanted once its views have gone.
unsafe impl SecondView for Host {
    type File = ();

    fn create_file(&self) -> Result {
        checked("map_views", table().map_views.map(|_| 0))
    }

    unsafe fn map_views(&self, (): &mut (), Views { main, alias, access, .. }: Views) -> Result {
        let (table, access) = (table(), access.bits().into());
        // SAFETY: C3, and the caller's promise.
        let code = table.map_views.map(|map| unsafe {
            map(table.context, main.start().as_ptr(), alias.start().as_ptr(), main.len(), access)
        });
        checked("map_views", code)
    }

    unsafe fn unmap_views(&self, _file: Option<&mut ()>, views: Views) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.discard(views.main).and(self.discard(views.alias)) }
    }
}

// SAFETY: the defaults refuse.
unsafe impl WriteSwitch for Host {}

// SAFETY: nothing forks without an operating system.
unsafe impl Lanes for Host {}

impl Doorbell for Host {
    fn ring(&self) {
        if let Some(wake) = table().wake {
            // SAFETY: C3.
            unsafe { wake(table().context) }
        }
    }

    fn wait(&self, timeout: Duration) {
        if let Some(wait) = table().wait {
            // SAFETY: C3.
            unsafe { wait(table().context, nanoseconds(timeout)) }
        }
    }

    fn now(&self) -> Duration {
        // SAFETY: C3.
        Duration::from_nanos(table().now.map_or(0, |now| unsafe { now(table().context) }))
    }
}
