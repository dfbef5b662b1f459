//! What a module shares with its handles: the present executor, and the means to replace it.
//!
//! A fresh executor starts empty, and gets each definition again when something needs it. So the time
//! to recover does not grow with the module.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use cranelift_codegen::isa::OwnedTargetIsa;
use jitport::controller::Launcher;
use jitport::internal::process_generation;
use jitport::{Addr, Span};

use super::executor::Executor;
use super::lock;
use super::units::Item;
use crate::JitError;

/// A fresh executor leaves the ranges of ended ones unused, so that a stale address faults. It does
/// so for all of the last one's, and for this many older ones. Each costs a mapping.
const OLDER_VACANCIES: usize = 1024;

pub(super) struct Supervisor {
    pub(super) launcher: Launcher,
    isa: OwnedTargetIsa,
    /// The [`process_generation`] of the process that made it.
    owner: u32,
    state: Mutex<State>,
    /// The loss of all data has been accepted for the executors before this serial number. The lock
    /// is held throughout a [`reload`](Self::reload), so that nothing is loaded twice.
    losses_accepted: Mutex<u64>,
}

#[derive(Default)]
struct State {
    /// Absent between its end and the next use.
    executor: Option<Arc<Executor>>,
    /// How many executors have ended, which is the present one's serial number.
    ended: u64,
    libraries: Vec<PathBuf>,
    /// Where ended executors had code, data and buffers, the oldest first.
    vacant: Vec<Span>,
}

impl Supervisor {
    pub(super) fn new(launcher: Launcher, isa: OwnedTargetIsa) -> Self {
        let (state, losses_accepted) = Default::default();
        Self { launcher, isa, owner: process_generation(), state, losses_accepted }
    }

    /// Fails in a forked child, where the executor is the parent's and any lock may be held for ever.
    pub(super) fn check_process(&self) -> Result<(), JitError> {
        let refusal = || "the module belongs to the parent of this forked process".into();
        if self.owner == process_generation() { Ok(()) } else { Err(JitError::Invalid(refusal())) }
    }

    /// Runs `operation`, and forgets the executor if it turns out to have ended.
    pub(super) fn with_executor<R>(
        &self,
        operation: impl FnOnce(&Arc<Executor>) -> Result<R, JitError>,
    ) -> Result<R, JitError> {
        let executor = self.running()?;
        operation(&executor).inspect_err(|error| self.forget_if_ended(&executor, error))
    }

    /// The same, but an executor that has already ended is replaced without an error.
    pub(super) fn with_live_executor<R>(
        &self,
        operation: impl FnOnce(&Arc<Executor>) -> Result<R, JitError>,
    ) -> Result<R, JitError> {
        let executor = self.running()?;
        if let Err(ending) = executor.remote().check() {
            self.forget_if_ended(&executor, &ending.into());
        }
        self.with_executor(operation)
    }

    /// Forgets `executor` if `error` says that it has ended.
    pub(super) fn forget_if_ended(&self, executor: &Arc<Executor>, error: &JitError) {
        if !error.is_ending() || self.check_process().is_err() {
            return;
        }
        let state = &mut *lock(&self.state);
        if state.executor.take_if(|present| Arc::ptr_eq(present, executor)).is_some() {
            state.ended += 1;
            state.vacant.drain(..state.vacant.len().saturating_sub(OLDER_VACANCIES));
            state.vacant.extend(executor.remote().footprint());
        }
    }

    pub(super) fn open_library(&self, path: PathBuf) -> Result<(), JitError> {
        self.with_executor(|executor| {
            executor.remote().open(&path)?;
            let mut state = lock(&self.state);
            // A handle may have started another executor meanwhile, which lacks the library.
            if state.ended > executor.serial {
                return Err(executor.ending());
            }
            state.libraries.push(path);
            Ok(())
        })
    }

    /// The address of `item`, which is loaded again if need be.
    pub(super) fn addr(&self, executor: &Arc<Executor>, item: &Item) -> Result<Addr, JitError> {
        if let Some(addr) = item.addr_in(executor) {
            return Ok(addr);
        }
        self.reload(executor, vec![item])?;
        item.addr_in(executor).ok_or_else(|| executor.ending())
    }

    /// Loads what `executor` lacks of `items`, and of all that they lead to.
    pub(super) fn reload(
        &self,
        executor: &Arc<Executor>,
        mut items: Vec<&Item>,
    ) -> Result<(), JitError> {
        let accepted = lock(&self.losses_accepted);
        let ended = *accepted..executor.serial;
        let (mut units, mut seen) = (Vec::new(), HashSet::new());
        while let Some(item @ Item { unit, .. }) = items.pop() {
            if item.addr_in(executor).is_none() && seen.insert(Arc::as_ptr(unit)) {
                if let Some(lost) = unit.members.iter().find(|it| it.was_changed_in(&ended)) {
                    return Err(JitError::Lost(lost.definition.name.to_string()));
                }
                items.extend(unit.referents());
                units.push(Arc::clone(unit));
            }
        }
        executor.load(&units)
    }

    /// Lets all data start again that an executor before this one has held.
    pub(super) fn accept_all_losses(&self, executor: &Executor) {
        let mut accepted = lock(&self.losses_accepted);
        *accepted = executor.serial.max(*accepted);
    }

    fn running(&self) -> Result<Arc<Executor>, JitError> {
        self.check_process()?;
        let state = &mut *lock(&self.state);
        if let Some(executor) = &state.executor {
            return Ok(Arc::clone(executor));
        }
        let isa = Arc::clone(&self.isa);
        let executor = Executor::start(&self.launcher, isa, state.ended, &state.vacant)?;
        state.libraries.iter().try_for_each(|path| executor.remote().open(path).map(drop))?;
        Ok(Arc::clone(state.executor.insert(Arc::new(executor))))
    }
}
