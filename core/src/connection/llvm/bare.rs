//! LLVM's services on a host without a dynamic loader, an unwinder or a debugger.

use core::fmt::Display;

use super::{DylibManager, FunctionRunner, Launch, Loader, MemoryAccess, MemoryManager, names};
use crate::collections::Escaped;
use crate::connection::{PublishError, Services};
use crate::memory::slab::DEFAULT_RANGE;
use crate::platform::{Addr, Platform, RawResult, WrapperFn};

/// The handle of the executor's own image, which is its only library.
const IMAGE: Addr = Addr::new(1);

/// Every service that LLVM's controllers expect, for a host without an operating system.
///
/// `exports` gives the address of each function or variable of the host that JIT'd code may name.
/// No other library can be opened. Unwind tables and debug objects are loaded, and since nothing
/// would read them they are registered nowhere.
///
/// # Errors
///
/// If there is no memory for them.
pub fn bare_services<P: Platform>(
    platform: &P,
    exports: impl Fn(&[u8]) -> Option<Addr> + Send + Sync + 'static,
) -> Result<Services<P>, PublishError<P>> {
    let mut services = Services::new(platform);
    services.add_service(DylibManager::new(Image(exports)))?;
    services.add_service(MemoryAccess::default())?;
    services.add_service(FunctionRunner::<()>::new(Launch::Released))?;
    services.add_service(MemoryManager::new(platform, platform.clone(), DEFAULT_RANGE))?;
    let registrars = [
        names::REGISTER_UNWIND_TABLE,
        names::DEREGISTER_UNWIND_TABLE,
        names::REGISTER_DEBUG_OBJECT,
        names::DEREGISTER_DEBUG_OBJECT,
    ];
    for name in registrars.into_iter().flatten() {
        services.add_symbol(name, empty_registry())?;
    }
    Ok(services)
}

/// A wrapper function that accepts any registration. Controllers will not start without one.
fn empty_registry() -> Addr {
    extern "C" fn accept(_args: *const u8, _len: usize) -> RawResult {
        RawResult::SUCCESS
    }
    Addr::from_ptr(accept as WrapperFn as *const ())
}

struct Image<F>(F);

#[derive(Debug, thiserror::Error)]
#[error("cannot open {0}: this executor has no libraries")]
struct NoLibraries<'a>(Escaped<'a>);

impl<F: Fn(&[u8]) -> Option<Addr> + Send + Sync + 'static> Loader for Image<F> {
    fn open(&self, path: &[u8]) -> Result<Addr, impl Display> {
        if path.is_empty() { Ok(IMAGE) } else { Err(NoLibraries(Escaped(path))) }
    }

    fn library(&self, handle: Addr) -> Option<impl Fn(&[u8]) -> Option<Addr>> {
        let is_registrar = |name: &[u8]| name == names::EXPORTED_DEBUG_REGISTRAR.as_bytes();
        (handle == IMAGE).then_some(move |name: &[u8]| {
            (self.0)(name).or_else(|| is_registrar(name).then(empty_registry))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::boxed::Box;
    use std::string::{String, ToString};
    use std::vec::Vec;

    use super::*;
    use crate::Bytes;
    use crate::connection::sps::{self, Decode, Encode, Expected, Seq};
    use crate::connection::{CallError, Ending, Peer, Setup, extension};
    use crate::platform::FixedRegion;

    const BLINK: Addr = Addr::new(0xb114c);

    /// A board's services, called as a dispatcher would.
    struct Board(Services<FixedRegion>);

    impl Peer<FixedRegion> for Board {
        fn platform(&self) -> &FixedRegion {
            self.0.platform()
        }

        fn call(&self, _: Addr, _: &[u8]) -> Result<Bytes<FixedRegion>, CallError<FixedRegion>> {
            Err(CallError::Ended(Ending::Closed))
        }
    }

    impl Board {
        fn new() -> Self {
            let region = FixedRegion::new(Box::leak(Box::new_uninit_slice(64 << 10)), 256, |_| ());
            let exports = |name: &[u8]| (name == b"blink").then_some(BLINK);
            Self(bare_services(&region.unwrap(), exports).unwrap())
        }

        fn symbol(&self, name: &str) -> Addr {
            let setup = sps::encode(self.platform(), &self.0.setup("triple", self)).unwrap();
            let mut symbols = sps::decode::<Setup>(&setup).unwrap().symbols;
            symbols.find(|symbol| symbol.0 == name.as_bytes()).unwrap().1
        }

        fn run(&self, function: Addr, args: impl Encode) -> Vec<u8> {
            let args = sps::encode(self.platform(), &args).unwrap();
            // SAFETY: the tests call only what the services publish.
            unsafe { self.0.call(function, &args, self) }.unwrap().to_vec()
        }

        fn open(&self, path: &str) -> Result<Addr, String> {
            let args = (self.symbol(names::DYLIB_INSTANCE[0]), path, 0u64);
            expected(&self.run(self.symbol(names::OPEN[0]), args))
        }

        fn find(&self, handle: Addr, name: &str) -> Result<Vec<Option<Addr>>, String> {
            let args = (self.symbol(names::DYLIB_INSTANCE[1]), handle, [(name, true)]);
            expected::<Seq<_>>(&self.run(self.symbol(names::RESOLVE[1]), args)).map(Vec::from_iter)
        }
    }

    fn expected<'a, T: Decode<'a>>(reply: &'a [u8]) -> Result<T, String> {
        sps::decode::<Expected<T, &str>>(reply).unwrap().0.map_err(str::to_string)
    }

    #[test]
    fn the_image_is_the_only_library_and_has_only_its_exports() {
        let board = Board::new();
        let image = board.open("").unwrap();
        assert_eq!(board.find(image, "blink").unwrap(), [Some(BLINK)]);
        assert_eq!(board.find(image, "printf").unwrap(), [None]);

        let refusal = board.open("libm.so.6").unwrap_err();
        assert_eq!(refusal, "cannot open libm.so.6: this executor has no libraries");
        let refusal = board.find(BLINK, "blink").unwrap_err();
        assert_eq!(refusal, "0xb114c is not the handle of an open library");
    }

    #[test]
    fn freeing_the_place_of_a_failed_link_is_no_error() {
        let board = Board::new();
        let manager = board.symbol(names::MEMORY_INSTANCE[0]);
        let reserve = board.symbol(names::RESERVE[0]);
        let slab: Addr = expected(&board.run(reserve, (manager, 1024u64))).unwrap();
        let free = |keys: &[Addr]| {
            let reply = board.run(board.symbol(names::DEINITIALIZE[0]), (manager, keys));
            sps::decode::<sps::Status<&str>>(&reply).unwrap().0.map_err(str::to_string)
        };
        assert_eq!(free(&[slab]), Ok(()));
        for wrong in [Addr::new(slab.get() + 1), Addr::new(slab.get() + 1024)] {
            assert!(free(&[slab, wrong]).unwrap_err().contains("no region has the key"));
        }
    }

    #[test]
    fn a_board_can_offer_the_extension() {
        let mut board = Board::new();
        let can_enforce = |timeout, memory: Option<u64>| {
            timeout == Some(core::time::Duration::from_micros(5)) && memory.is_none()
        };
        extension::offer(&mut board.0, can_enforce).unwrap();
        let hello = |limits: extension::Hello| board.run(board.symbol(extension::HELLO), limits);
        assert_eq!([hello((Some(5000), None)), hello((Some(5000), Some(1)))], [[1], [0]]);
    }

    #[test]
    #[cfg(feature = "alloc")]
    fn a_board_can_encode_a_report_without_the_type() {
        let (board, cause) = (Board::new(), extension::Cause::signal(11, Some(BLINK)));
        let bytes = sps::encode(board.platform(), &(cause, [(); 0])).unwrap();
        let report: extension::Report = sps::decode_exact(&bytes).unwrap();
        assert_eq!(report.to_string(), "SIGSEGV at address 0xb114c");
    }

    #[test]
    fn a_registration_succeeds_whichever_way_its_function_is_found() {
        let board = Board::new();
        let looked_up = board.find(IMAGE, names::EXPORTED_DEBUG_REGISTRAR).unwrap()[0].unwrap();
        for function in [looked_up, board.symbol(names::REGISTER_UNWIND_TABLE[0])] {
            assert_eq!(board.run(function, (BLINK, BLINK)), [0]);
        }
    }
}
