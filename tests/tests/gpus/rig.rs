//! The C libraries of `programs/gpu`, and a server that the device client can call.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::ffi::{CStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use jitport::device::{Device, Libc, Options, Server};
use jitport_tests::tools::{self, Missing};
use jitport_tests::workshop::{Workshop, source};

pub(crate) const HSA: &str = "libhsa-runtime64.so.1";
pub(crate) const CUDA: &str = "libcuda.so.1";
pub(crate) const SLAB: u64 = 2 << 20;

/// The folder of the device client and the kernels.
pub(crate) fn device_code() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../std-shell/cli/src/gpu/device")
}

pub(crate) fn cuda_include() -> Result<String, Missing> {
    Ok(format!("-isystem{}", tools::cuda("include/cuda.h")?.with_file_name("").display()))
}

/// Puts what `build` makes in `workshop`, as `file`. It is built only once for each `key`.
pub(crate) fn place(
    workshop: &Workshop,
    file: &str,
    key: &'static str,
    build: impl FnOnce() -> Result<PathBuf, Missing>,
) -> Result<PathBuf, Missing> {
    static BUILT: Mutex<BTreeMap<&str, Vec<u8>>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap();
    if !built.contains_key(key) {
        built.insert(key, fs::read(build()?).unwrap());
    }
    Ok(workshop.write(file, &built[key]))
}

/// Puts the library made from `programs/gpu/NAME` in `workshop`, as `file`.
pub(crate) fn install(
    workshop: &Workshop,
    name: &'static str,
    file: &str,
    flags: &[&str],
) -> Result<PathBuf, Missing> {
    let includes = [source("gpu/simt"), device_code()].map(|it| format!("-I{}", it.display()));
    let common = ["-std=gnu23", "-O1", "-shared", "-Wl,-Bsymbolic", &includes[0], &includes[1]];
    let flags = [&common, flags].concat();
    place(workshop, file, name, || workshop.compile(format!("gpu/{name}"), "so", flags))
}

pub(crate) fn install_hsa_mock(workshop: &Workshop) -> Result<PathBuf, Missing> {
    tools::rocr()?;
    install(workshop, "hsa.c", HSA, &[])
}

pub(crate) fn install_cuda_mock(workshop: &Workshop) -> Result<PathBuf, Missing> {
    install(workshop, "cuda.c", CUDA, &[&cuda_include()?])
}

/// One of our C libraries. Each copy of one has its own state.
pub(crate) struct Library(ManuallyDrop<libloading::Library>);

/// Calls a function of a [`Library`], whose C types are those of the arguments and the result.
macro_rules! c {
    ($library:expr, $name:ident($($argument:expr),*) $(-> $result:ty)?) => {{
        let function: extern "C" fn($($crate::rig::c!(@type $argument)),*) $(-> $result)? =
            $library.function(stringify!($name));
        function($($argument),*)
    }};
    (@type $argument:expr) => { _ };
}

pub(crate) use c;

impl Library {
    pub(crate) fn open(path: impl AsRef<Path>) -> Self {
        // SAFETY: it is ours, or the HSA runtime.
        Self(ManuallyDrop::new(unsafe { libloading::Library::new(path.as_ref()) }.unwrap()))
    }

    pub(crate) fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the tests name the right types, and the library is never closed.
        *unsafe { self.0.get::<F>(name) }.unwrap()
    }

    /// How many allocations, handles and counts a mock has given out and not had back.
    pub(crate) fn held(&self) -> i32 {
        c!(self, mock_held() -> i32)
    }

    pub(crate) fn quirk(&self, name: &'static CStr) {
        c!(self, mock_quirk(name.as_ptr()));
    }

    /// Runs `life` with each call of this mock failing in turn, and returns the functions that did.
    ///
    /// Nothing may be left held. A failure must come back as an error that names the function,
    /// unless that is one of `cleaners`, which `life` calls when it is too late to tell anyone.
    pub(crate) fn fail_each_call(
        &self,
        cleaners: &[&str],
        life: impl Fn() -> Result<(), Box<dyn Error>>,
    ) -> BTreeSet<String> {
        let (held, mut failed) = (self.held(), BTreeSet::new());
        for nth in 1i32.. {
            c!(self, mock_fail_call(nth));
            let outcome = life().map_err(|error| error.to_string());
            let function = c!(self, mock_failed_call() -> *const c_char);
            if function.is_null() {
                assert_eq!((outcome, self.held()), (Ok(()), held));
                break;
            }
            // SAFETY: it is a function's `__func__`.
            let function = unsafe { CStr::from_ptr(function) }.to_str().unwrap();
            let name = function.trim_end_matches("_v2");
            assert_eq!(self.held(), held, "after call {nth}, of {name}");
            match outcome {
                Err(error) => {
                    assert!(error.starts_with(&format!("{name} failed")), "{name}: {error}")
                }
                Ok(()) => {
                    assert!(cleaners.contains(&name), "call {nth}, of {name}, went unnoticed")
                }
            }
            failed.insert(function.into());
        }
        failed
    }
}

/// The device client, run on this thread.
pub(crate) struct Waves(Library);

impl Waves {
    pub(crate) fn install(workshop: &Workshop) -> Result<PathBuf, Missing> {
        install(workshop, "simt/waves.c", "waves.so", &[])
    }

    pub(crate) fn open(path: impl AsRef<Path>) -> Self {
        Self(Library::open(path))
    }

    /// Runs `count` waves of `check_calls` through the installed `client`, and returns their tally.
    pub(crate) fn run(
        &self,
        device: &dyn Device,
        width: u32,
        client: *const c_void,
        count: u32,
        interrupt: extern "C" fn(u32),
    ) -> Tally {
        let resident = device.resident_waves();
        let tally =
            c!(self.0, waves_check(client, width, resident, count, interrupt) -> *const Tally);
        // SAFETY: it points to `check_tally`.
        unsafe { tally.read() }
    }
}

/// The start of `check_tally`: increments, echoes, prints and slabs that were right.
pub(crate) type Tally = [u32; 4];

#[track_caller]
pub(crate) fn assert_all_right([increments, echoes, prints, slabs]: Tally, width: u32, waves: u32) {
    assert_eq!([increments + echoes, prints, slabs], [2 * width * waves, 2 * waves, 1]);
}

/// A server for the kernels, which takes any complaint for a failure.
pub(crate) fn libc_server() -> Server {
    let server = Server::new(Options::new().log(|event| panic!("{event}")));
    server.register(Arc::new(Libc::new().stdout(io::sink()))).unwrap();
    server
}
