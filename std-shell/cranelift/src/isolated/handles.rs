//! Functions and data that are used without the module.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::Signature;
use jitport::controller::{ControllerError, Remote};
use jitport::heap::Section;
use jitport::{Addr, Span};

use super::call::IsolatedCall;
use super::executor::Executor;
use super::supervisor::Supervisor;
use super::units::Item;
use super::values::Slots;
use crate::JitError;
use crate::error::shown;

/// An item in one executor.
#[derive(Clone)]
pub(super) struct Handle {
    /// It is dropped first. If that ends the executor, nothing need be freed there.
    pub(super) supervisor: Arc<Supervisor>,
    executor: Weak<Executor>,
    pub(super) item: Item,
    addr: Addr,
}

impl Handle {
    fn new(
        supervisor: &Arc<Supervisor>,
        executor: &Arc<Executor>,
        item: &Item,
    ) -> Result<Self, JitError> {
        let (addr, executor) = (supervisor.addr(executor, item)?, Arc::downgrade(executor));
        Ok(Self { supervisor: Arc::clone(supervisor), executor, item: item.clone(), addr })
    }

    pub(super) fn name(&self) -> &str {
        &self.item.definition().name
    }

    fn with_executor<R>(
        &self,
        operation: impl FnOnce(&Arc<Executor>) -> Result<R, JitError>,
    ) -> Result<R, JitError> {
        self.supervisor.check_process()?;
        let lost = || JitError::Lost(self.name().into());
        let executor = self.executor.upgrade().ok_or_else(lost)?;
        operation(&executor).map_err(|error| {
            self.supervisor.forget_if_ended(&executor, &error);
            if error.is_ending() { lost() } else { error }
        })
    }

    fn remote(&self) -> Result<Remote, JitError> {
        self.with_executor(|it| Ok(it.remote().check().map(|()| Remote::clone(it.remote()))?))
    }
}

/// A finalized function of an [`IsolatedModule`](super::IsolatedModule), which any thread may call
/// while the module compiles. It keeps the function and the executor, even after the module has gone.
///
/// It belongs to one executor. Once that has ended, it gives [`JitError::Lost`] until you
/// [`renew`](Self::renew) it, so that no address from that executor reaches the next unawares.
#[derive(Clone)]
pub struct IsolatedFunction {
    handle: Handle,
    trampoline: Addr,
}

impl IsolatedFunction {
    pub(super) fn new(
        supervisor: &Arc<Supervisor>,
        executor: &Arc<Executor>,
        item: &Item,
    ) -> Result<Self, JitError> {
        let handle = Handle::new(supervisor, executor, item)?;
        Ok(Self { trampoline: executor.trampoline(handle.name(), signature(item))?, handle })
    }

    /// Calls it, and waits for its results.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start) and [`IsolatedCall::wait`].
    pub fn call(&self, args: &[DataValue]) -> Result<Vec<DataValue>, JitError> {
        self.start(args)?.wait()
    }

    /// Starts a call. Every scalar type will do, and vectors of up to 128 bits. A pointer is an integer.
    ///
    /// # Errors
    ///
    /// [`JitError::Invalid`] if `args` do not fit its signature, or [`JitError::Lost`].
    pub fn start(&self, args: &[DataValue]) -> Result<IsolatedCall, JitError> {
        self.handle.with_executor(|executor| self.start_in(executor, args))
    }

    pub(super) fn start_in(
        &self,
        executor: &Arc<Executor>,
        args: &[DataValue],
    ) -> Result<IsolatedCall, JitError> {
        let Self { handle, trampoline } = self;
        let Signature { params, returns, .. } = &**signature(&handle.item);
        let args = Slots::pack(args, params).map_err(|mismatch| {
            JitError::Invalid(format!("{} is given {mismatch}", shown(handle.name())))
        })?;
        let (addrs, results_len) = ([*trampoline, handle.addr], Slots::len(returns) as u32);
        let call = executor.remote().begin_call(addrs, &args.0, results_len, &handle.item.unit)?;
        Ok(IsolatedCall::new(call, Arc::clone(executor), handle.clone()))
    }

    /// Its executor, for sharing buffers with it.
    ///
    /// # Errors
    ///
    /// [`JitError::Lost`], if that has ended.
    pub fn executor(&self) -> Result<Remote, JitError> {
        self.handle.remote()
    }

    /// The same function in the present executor, which is started if need be.
    ///
    /// # Errors
    ///
    /// [`JitError::Lost`] if it leads to data that has not been renewed, or [`JitError::Executor`].
    pub fn renew(&self) -> Result<Self, JitError> {
        let Handle { supervisor, item, .. } = &self.handle;
        supervisor.with_live_executor(|executor| Self::new(supervisor, executor, item))
    }
}

pub(super) fn signature(function: &Item) -> &Arc<Signature> {
    function.definition().signature.as_ref().expect("it is a function")
}

/// Finalized data of an [`IsolatedModule`](super::IsolatedModule). It keeps the data and the executor.
///
/// # Errors
///
/// It belongs to one executor. Once that has ended, all but [`renew`](Self::renew) give
/// [`JitError::Lost`].
#[derive(Clone)]
pub struct IsolatedData(Handle);

impl IsolatedData {
    pub(super) fn new(
        supervisor: &Arc<Supervisor>,
        executor: &Arc<Executor>,
        item: &Item,
    ) -> Result<Self, JitError> {
        Handle::new(supervisor, executor, item).map(Self)
    }

    /// Where its executor has it.
    pub fn span(&self) -> Result<Span, JitError> {
        self.0.remote()?;
        self.part(0..self.0.item.definition().object.len)
    }

    /// Reads the bytes at these offsets. Any outside it give [`JitError::Invalid`].
    pub fn read(&self, offsets: Range<usize>) -> Result<Vec<u8>, JitError> {
        let span = self.part(offsets)?;
        self.0.with_executor(|executor| Ok(executor.remote().read(span)?))
    }

    /// Writes `bytes` at `offset`. A constant, or bytes outside it, give [`JitError::Invalid`].
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), JitError> {
        if self.0.item.definition().object.section != Section::Writable {
            return Err(JitError::Invalid(format!("{} is not writable", shown(self.0.name()))));
        }
        let span = self.part(offset..offset.saturating_add(bytes.len()))?;
        self.0.with_executor(|executor| Ok(executor.remote().write(span.start(), bytes)?))
    }

    /// The same data in the present executor, which is started if need be. If its contents were
    /// lost, they are as first defined, and the functions that use it can run again.
    ///
    /// It fails while it leads to other data that is lost, and counts as renewed all the same.
    pub fn renew(&self) -> Result<Self, JitError> {
        let Handle { supervisor, item, .. } = &self.0;
        supervisor.with_live_executor(|executor| {
            item.accept_loss(executor);
            Self::new(supervisor, executor, item)
        })
    }

    fn part(&self, Range { start, end }: Range<usize>) -> Result<Span, JitError> {
        let (name, len) = (shown(self.0.name()), self.0.item.definition().object.len);
        if start > end || end > len {
            return Err(JitError::Invalid(format!(
                "{start}..{end} is not in {name}, of {len} bytes"
            )));
        }
        let wraps = || ControllerError::Failed("the data wraps around".into());
        Ok(Span::new(self.0.addr, end).ok_or_else(wraps)?.split_at(start).1)
    }
}

impl fmt::Debug for IsolatedFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IsolatedFunction").field(&self.handle.name()).finish()
    }
}

impl fmt::Debug for IsolatedData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IsolatedData").field(&self.0.name()).finish()
    }
}
