//! Requests to the executor's services, typed as LLVM 22 types them.

use super::{
    Executor,
    sps::{Encode, Error, Expected},
};

pub(crate) const MEMORY_MANAGER: &str = "SimpleExecutorMemoryManager_Instance";
pub(crate) const RESERVE: &str = "SimpleExecutorMemoryManager_reserve_wrapper";
pub(crate) const INITIALIZE: &str = "SimpleExecutorMemoryManager_initialize_wrapper";
pub(crate) const DEINITIALIZE: &str = "SimpleExecutorMemoryManager_deinitialize_wrapper";
pub(crate) const RELEASE: &str = "SimpleExecutorMemoryManager_release_wrapper";

pub(crate) const DYLIB_MANAGER: &str = "SimpleExecutorDylibManager_Instance";
pub(crate) const OPEN: &str = "SimpleExecutorDylibManager_open_wrapper";
pub(crate) const RESOLVE: &str = "SimpleExecutorDylibManager_resolve_wrapper";

pub(crate) const MAPPER: &str = "ExecutorSharedMemoryMapperService_Instance";
pub(crate) const SHARED_RESERVE: &str = "ExecutorSharedMemoryMapperService_Reserve";
pub(crate) const SHARED_INITIALIZE: &str = "ExecutorSharedMemoryMapperService_Initialize";
pub(crate) const SHARED_DEINITIALIZE: &str = "ExecutorSharedMemoryMapperService_Deinitialize";
pub(crate) const SHARED_RELEASE: &str = "ExecutorSharedMemoryMapperService_Release";

pub(crate) const RUN_AS_MAIN: &str = "bootstrap_run_as_main_wrapper";
pub(crate) const RUN_AS_VOID: &str = "bootstrap_run_as_void_function_wrapper";
pub(crate) const RUN_AS_INT: &str = "bootstrap_run_as_int_function_wrapper";

pub(crate) const REGISTER_TABLE: &str = "llvm_orc_registerEHFrameAllocAction";
pub(crate) const DEREGISTER_TABLE: &str = "llvm_orc_deregisterEHFrameAllocAction";

/// The name of a memory read or write, such as `read_uint8s`.
pub(crate) fn access(operation: &str) -> String {
    format!("bootstrap_mem_{operation}_wrapper")
}

pub(crate) const PAGE: u64 = 4096;

pub(crate) const READ: u8 = 1;
pub(crate) const WRITE: u8 = 2;
pub(crate) const EXECUTE: u8 = 4;
pub(crate) const FINALIZE_ONLY: u8 = 8;

/// Flags, address, size and content.
pub(crate) type Segment<'a> = (u8, u64, u64, &'a [u8]);

/// A wrapper function and its arguments.
pub(crate) type Action<'a> = (u64, &'a [u8]);
pub(crate) const NO_ACTION: Action<'_> = (0, b"");

/// An address, and two bytes of flags.
pub(crate) type Definition = (u64, u8, u8);

/// The code of `int f(void) { return value; }`, padded to 12 bytes.
pub(crate) fn returning(value: i32) -> [u8; 12] {
    let [a, b, c, d] = value.to_le_bytes();
    if cfg!(target_arch = "aarch64") {
        // ldr w0, . + 8; ret
        [0x40, 0, 0, 0x18, 0xc0, 0x03, 0x5f, 0xd6, a, b, c, d]
    } else {
        // mov eax, value; ret
        [0xb8, a, b, c, d, 0xc3, 0, 0, 0, 0, 0, 0]
    }
}

impl Executor {
    pub(crate) fn reserve(&mut self, size: u64) -> Expected<u64> {
        self.call(RESERVE, (self.symbol(MEMORY_MANAGER), size))
    }

    /// Each pair of `actions` is a finalize action, then a dealloc action.
    pub(crate) fn initialize(
        &mut self,
        segments: &[Segment<'_>],
        actions: &[(Action<'_>, Action<'_>)],
    ) -> Expected<u64> {
        self.call(INITIALIZE, (self.symbol(MEMORY_MANAGER), segments, actions))
    }

    pub(crate) fn deinitialize(&mut self, keys: &[u64]) -> Result<(), String> {
        self.call_fallible(DEINITIALIZE, (self.symbol(MEMORY_MANAGER), keys))
    }

    pub(crate) fn release(&mut self, bases: &[u64]) -> Result<(), String> {
        self.call_fallible(RELEASE, (self.symbol(MEMORY_MANAGER), bases))
    }

    /// Calls a function that returns an [`Error`].
    pub(crate) fn call_fallible(
        &mut self,
        name: &str,
        arguments: impl Encode,
    ) -> Result<(), String> {
        self.call::<Error>(name, arguments).map_or(Ok(()), Err)
    }

    pub(crate) fn read(&mut self, address: u64, size: u64) -> Vec<u8> {
        let buffers: Vec<Vec<u8>> = self.call(&access("read_buffers"), [(address, address + size)]);
        let [buffer] = buffers.try_into().expect("one buffer for one range");
        buffer
    }

    pub(crate) fn write(&mut self, address: u64, bytes: &[u8]) {
        self.call(&access("write_buffers"), [(address, bytes)])
    }

    pub(crate) fn open(&mut self, path: &str) -> Expected<u64> {
        self.call(OPEN, (self.symbol(DYLIB_MANAGER), path, 0u64))
    }

    /// Each of `names` comes with whether it is required.
    pub(crate) fn resolve(
        &mut self,
        library: u64,
        names: &[(&str, bool)],
    ) -> Vec<Option<Definition>> {
        self.call::<Expected<_>>(RESOLVE, (library, names)).expect("the look-up succeeds")
    }

    #[track_caller]
    pub(crate) fn address_of(&mut self, library: u64, name: &str) -> u64 {
        match self.resolve(library, &[(name, true)])[..] {
            [Some((address, ..))] if address != 0 => address,
            ref answer => panic!("{name} resolves to {answer:?}"),
        }
    }

    /// The address of a symbol of the process.
    #[track_caller]
    pub(crate) fn exported(&mut self, name: &str) -> u64 {
        let process = self.open("").unwrap();
        self.address_of(process, name)
    }

    /// Runs an `int f(void)`.
    pub(crate) fn run(&mut self, function: u64) -> i32 {
        self.call(RUN_AS_VOID, function)
    }

    /// Initializes the page at `address` with a function that returns `value`, and runs that.
    #[track_caller]
    pub(crate) fn assert_runs_code_at(&mut self, address: u64, value: i32) {
        let key = self.initialize(&[(READ | EXECUTE, address, PAGE, &returning(value))], &[]);
        assert_eq!(key, Ok(address));
        assert_eq!(self.run(address), value);
    }

    /// Takes a function through its whole life.
    #[track_caller]
    pub(crate) fn assert_works(&mut self) {
        let base = self.reserve(PAGE).unwrap();
        self.assert_runs_code_at(base, 42);
        self.release(&[base]).unwrap();
    }
}
