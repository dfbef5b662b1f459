//! Finding the handlers of `try_call`.

use jitport::Addr;
use wasmtime_unwinder::ExceptionTable;

use super::JitModule;

impl JitModule {
    /// The start and the exception table of the function at `pc`, for an unwinder such as
    /// Wasmtime's `Handler::find`. A function that was defined from bytes has none.
    ///
    /// As with cranelift-jit, you supply the host function that throws, with version 48 of the
    /// crate `wasmtime-internal-unwinder`, and set `preserve_frame_pointers`. `try_call` catches
    /// neither panics nor C++ exceptions.
    ///
    /// It also finds what has been freed or replaced and is still running, and the functions of
    /// other modules of the same runtime. What it finds stays until this module next finalizes or
    /// frees. A thread that lacks the module can parse
    /// [`exception_table`](jitport::runtime::Function::exception_table) from a look-up instead.
    pub fn lookup_wasmtime_exception_data(&self, pc: usize) -> Option<(usize, ExceptionTable<'_>)> {
        let lookup = self.runtime.lookup();
        let function = lookup.at(Addr::new(pc as u64))?.function();
        let start = function.code().start();
        let table = std::ptr::from_ref(function.exception_table());
        self.lent_tables.borrow_mut().insert(start, function.hold()?);
        // SAFETY: the hold keeps the table, and is dropped only by a method that takes `&mut self`.
        let table = ExceptionTable::parse(unsafe { &*table }).ok()?;
        Some((start.get() as usize, table))
    }
}
