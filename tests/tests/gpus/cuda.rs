//! The CUDA back end on a mock of the driver, and on NVIDIA's own stub of it.

use std::ffi::{CString, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::Arc;

use jitport::device::cuda::{Context, Driver};
use jitport::device::{
    Attached, Device, DeviceError, Exchange, Handled, Image, Libc, LoadError, Options, Server,
};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use jitport_tests::tools::{self, Missing};
use jitport_tests::workshop::Workshop;

use crate::client::ptx;
use crate::headers::cuda_functions;
use crate::rig::{Library, SLAB, Tally, assert_all_right, c, install_cuda_mock, libc_server};

type Handle = *mut c_void;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        nvidias_stub_has_every_function_and_is_called_a_stub,
        the_gpus_are_described_without_a_context,
        the_clients_size_decides_whether_a_module_is_served,
        a_module_comes_and_goes_while_anothers_kernel_calls,
        the_heap_is_reserved_while_any_module_is_attached,
        a_module_that_another_librarys_server_has_is_refused,
        the_kernel_notices_a_wrong_answer,
        a_context_of_the_programs_is_neither_retained_nor_left_current,
        each_call_may_fail_and_nothing_leaks,
        a_forked_child_never_calls_its_parents_driver,
    ]
}

struct Rig {
    _workshop: Workshop,
    path: PathBuf,
    mock: Library,
}

impl Rig {
    fn new() -> Result<Self, Missing> {
        let workshop = Workshop::new();
        let path = install_cuda_mock(&workshop)?;
        Ok(Self { _workshop: workshop, mock: Library::open(&path), path })
    }

    fn load(&self) -> Result<Driver, LoadError> {
        // SAFETY: the mock behaves as the driver does.
        unsafe { Driver::load_from(&self.path) }
    }

    fn context(&self, ordinal: usize) -> Context {
        self.load().unwrap().gpus()[ordinal].primary_context().unwrap()
    }

    /// Makes the program's own calls, which must all succeed.
    fn within<const N: usize>(&self, context: &Context, calls: impl FnOnce() -> [u32; N]) {
        c!(self.mock, cuCtxPushCurrent_v2(context.as_raw()) -> u32);
        assert_eq!(calls(), [0; N]);
        c!(self.mock, cuCtxPopCurrent_v2(&mut null_mut::<c_void>()) -> u32);
    }

    fn module(&self, context: &Context, ptx: &str) -> Handle {
        let (mut module, ptx) = (null_mut(), CString::new(ptx).unwrap());
        self.within(context, || {
            [c!(self.mock, cuModuleLoadData(&mut module, ptx.as_ptr()) -> u32)]
        });
        module
    }

    /// The first fields of the module's client, which the mock keeps in the host's memory.
    fn client(&self, module: Handle) -> *mut [u64; 6] {
        c!(self.mock, mock_client(module) -> *mut [u64; 6])
    }

    /// Starts `check_calls`, with one warp to a block.
    fn launch(&self, context: &Context, module: Handle, warps: u32) {
        let (mock, mut kernel, null): (_, Handle, Handle) = (&self.mock, null_mut(), null_mut());
        self.within(context, || [
            c!(mock, cuModuleGetFunction(&mut kernel, module, c"check_calls".as_ptr()) -> u32),
            c!(mock, cuLaunchKernel(kernel, warps, 1, 1, 32, 1, 1, 0, null, &&warps, null) -> u32),
        ]);
    }

    /// Waits for the kernel.
    fn tally(&self, context: &Context, module: Handle) -> Tally {
        // SAFETY: the tests unload no module.
        let span = unsafe { context.module(module) }.find(c"check_tally").unwrap().unwrap();
        let (mut tally, from) = ([0; 5], span.start().get());
        self.within(context, || {
            [c!(self.mock, cuMemcpyDtoH_v2(&mut tally, from, span.len()) -> u32)]
        });
        *tally.first_chunk().unwrap()
    }
}

fn attach(server: &Server, context: &Context, module: Handle) -> Result<Attached, DeviceError> {
    // SAFETY: the tests unload no module.
    server.attach(unsafe { context.module(module) })
}

fn nvidias_stub_has_every_function_and_is_called_a_stub() -> Outcome {
    // SAFETY: every function of the stub only fails.
    let error = unsafe { Driver::load_from(tools::cuda("lib/stubs/libcuda.so")?) }.unwrap_err();
    assert_eq!(
        error.to_string(),
        "cuInit failed: this is the toolkit's stub of libcuda, not the driver (error 34)"
    );
    Ok(())
}

fn the_gpus_are_described_without_a_context() -> Outcome {
    let rig = Rig::new()?;
    let driver = rig.load().unwrap();
    let [gpu, _] = driver.gpus() else { panic!("{driver:?}") };
    assert_eq!(
        (gpu.name(), gpu.compute_capability(), gpu.resident_waves()),
        ("Mock GPU", (9, 0), 64)
    );
    assert_eq!((driver.version(), rig.mock.held()), ((12, 4), 0));
    Ok(())
}

fn the_clients_size_decides_whether_a_module_is_served() -> Outcome {
    let (rig, server) = (Rig::new()?, libc_server());
    let context = rig.context(0);
    let attach = |ptx| attach(&server, &context, rig.module(&context, ptx));
    assert!(matches!(attach(".b8 __llvm_rpc_client[552]"), Ok(Attached::Served(_))));
    assert_eq!(attach(".b8 __llvm_rpc_client[2104]"), Err(DeviceError::ClientSize(2104)));
    assert_eq!(attach(".b8 something_else[552]"), Ok(Attached::Skipped));
    Ok(())
}

/// The driver's allocator waits for the kernel, and the kernel for its `malloc` and its `free`.
fn a_module_comes_and_goes_while_anothers_kernel_calls() -> Outcome {
    let (rig, server) = (Rig::new()?, libc_server());
    let context = rig.context(0);
    let [busy, visitor] = [(); 2].map(|()| rig.module(&context, &ptx()));
    let held = rig.mock.held();

    attach(&server, &context, busy).unwrap();
    rig.launch(&context, busy, 500);
    server.detach(attach(&server, &context, visitor).unwrap().id().unwrap()).unwrap();
    assert_all_right(rig.tally(&context, busy), 32, 500);

    server.stop().unwrap();
    assert_eq!(rig.mock.held(), held);
    Ok(())
}

fn the_heap_is_reserved_while_any_module_is_attached() -> Outcome {
    let (rig, server) = (Rig::new()?, libc_server());
    let context = rig.context(0);
    let [one, other] = [(); 2].map(|()| rig.module(&context, &ptx()));
    let held = rig.mock.held();
    let attach = |context: &Context, module| attach(&server, context, module).map(Attached::id);
    let fits = |slabs| context.allocate(slabs * SLAB).and_then(|at| context.free(at)).is_ok();

    let refusal = attach(&context.clone().heap_size(u64::MAX), one).unwrap_err();
    assert!(refusal.to_string().starts_with("cuMemAlloc failed: out of memory"), "{refusal}");
    let first = attach(&context.clone().heap_size(0), one).unwrap().unwrap();
    let full = context.allocate(1).unwrap_err();
    assert!(full.is_out_of_memory() && full.to_string().contains("Context::heap_size"), "{full}");

    let second = attach(&context, other).unwrap().unwrap();
    assert_eq!([32, 33].map(fits), [true, false]);
    server.detach(second).unwrap();
    assert!(fits(32));
    server.detach(first).unwrap();
    assert_eq!((fits(1), rig.mock.held()), (false, held));
    Ok(())
}

/// That may be LLVM's, or another copy of jitport.
fn a_module_that_another_librarys_server_has_is_refused() -> Outcome {
    let (rig, server) = (Rig::new()?, libc_server());
    let context = rig.context(0);
    for (len, theirs) in [
        (552, [2, 0x1000, 0x1008, 0x1010, 0x1030, 0]),
        (2096, [2, 0x1000, 0x1040, 0x1048, 0x1050, 0x1070]),
    ] {
        let module = rig.module(&context, &format!(".b8 __llvm_rpc_client[{len}]"));
        // SAFETY: no kernel runs.
        let swap = |fields| unsafe { rig.client(module).replace(fields) };
        swap(theirs);
        assert_eq!(attach(&server, &context, module), Err(DeviceError::AlreadyAttached));
        // Stray bytes are no one's ports.
        assert_eq!(swap([0xa5a5_a5a5; 6]), theirs);
        server.detach(attach(&server, &context, module).unwrap().id().unwrap()).unwrap();
        assert_eq!(swap(theirs), [0; 6]);
    }
    Ok(())
}

fn the_kernel_notices_a_wrong_answer() -> Outcome {
    const INCREMENT: u32 = 0x6300_8000;
    let (rig, server) = (Rig::new()?, Server::new(Options::new()));
    let wrongs_lane_5 = async |exchange: &mut Exchange<'_>| {
        if exchange.opcode() != INCREMENT {
            return Handled::No;
        }
        exchange.recv_and_send(|lane, packet| packet[0] += u64::from(lane != 5)).await;
        Handled::Yes
    };
    server.register(Arc::new(wrongs_lane_5)).unwrap();
    server.register(Arc::new(Libc::new().stdout(std::io::sink()))).unwrap();
    let context = rig.context(0);
    let module = rig.module(&context, &ptx());
    attach(&server, &context, module).unwrap();

    rig.launch(&context, module, 1);
    assert_eq!(rig.tally(&context, module), [62, 0, 2, 1]);
    Ok(())
}

fn a_context_of_the_programs_is_neither_retained_nor_left_current() -> Outcome {
    let (rig, server) = (Rig::new()?, libc_server());
    let programs = rig.context(1);
    let (module, held) = (rig.module(&programs, &ptx()), rig.mock.held());
    // SAFETY: `programs` outlives it.
    let context = unsafe { rig.load().unwrap().context(programs.as_raw()) }.unwrap();
    assert_eq!((context.resident_waves(), rig.mock.held()), (32, held));

    attach(&server, &context, module).unwrap();
    assert_eq!(c!(rig.mock, mock_depth() -> i32), 0);
    drop((server, context));
    assert_eq!(rig.mock.held(), held);
    Ok(())
}

fn each_call_may_fail_and_nothing_leaks() -> Outcome {
    let (rig, server) = (Rig::new()?, libc_server());
    let (programs, module) = (rig.context(1), rig.module(&rig.context(0), &ptx()));
    let cleaners = [
        "cuCtxPushCurrent",
        "cuCtxPopCurrent",
        "cuDevicePrimaryCtxRelease",
        "cuMemFree",
        "cuMemFreeHost",
    ];
    let failed = rig.mock.fail_each_call(&cleaners, || {
        // SAFETY: no kernel runs.
        unsafe { rig.client(module).write([0; 6]) };
        let driver = rig.load()?;
        // SAFETY: `programs` outlives it.
        unsafe { driver.context(programs.as_raw()) }?;
        let context = driver.gpus()[0].primary_context()?;
        let image = attach(&server, &context, module)?.id().ok_or("skipped")?;
        let slabs = context.allocate(SLAB).and_then(|slab| context.free(slab));
        let slabs = slabs.and_then(|()| context.allocate(3 * SLAB));
        server.detach(image)?;
        Ok(slabs.map(drop)?)
    });
    assert_eq!(failed, cuda_functions().collect());
    assert_eq!(c!(rig.mock, mock_depth() -> i32), 0);
    Ok(())
}

fn a_forked_child_never_calls_its_parents_driver() -> Outcome {
    let (rig, server) = (Rig::new()?, libc_server());
    let context = rig.context(0);
    attach(&server, &context, rig.module(&context, &ptx())).unwrap();
    context.allocate(SLAB).unwrap();
    // A slab that is still in use keeps the heap.
    server.stop().unwrap();
    let (held, mut status) = (rig.mock.held(), 0);
    let mock_held: extern "C" fn() -> i32 = rig.mock.function("mock_held");
    // SAFETY: the child uses only `malloc`, jitport and its own copy of the mock.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let is_refused =
                context.allocate(SLAB).is_err_and(|it| it.to_string().contains("fork"));
            drop(context);
            libc::_exit((!is_refused || mock_held() != held).into());
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    assert_eq!(status, 0);
    Ok(())
}
