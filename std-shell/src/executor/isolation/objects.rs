//! Finding a function of the controller's process in the executor's.
//!
//! Both load the program and its libraries at addresses of their own, so a function is named by its
//! ELF object and its offset in that. An object is known by its program headers and notes, which
//! include its build id, so that another program, or a library that was replaced, is refused.

use std::ffi::{CStr, CString, c_int, c_void};
use std::slice;

use jitport_core::internal::Escaped;
use jitport_core::platform::{Addr, Span};

use crate::executor::loader::dlopen;

/// The program, or a library that it has loaded.
pub(crate) struct LoadedObject {
    /// It is empty for the program.
    pub(crate) path: Vec<u8>,
    pub(crate) identity: Vec<u8>,
    /// What was added to the addresses in its file.
    pub(crate) bias: Addr,
    /// Its segments that are not writable, and so are the same in every process.
    pub(crate) constant: Vec<Span>,
}

pub(crate) fn loaded_objects() -> Vec<LoadedObject> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object that stays loaded meanwhile, and `all` is as below.
        unsafe {
            let all = &mut *all.cast::<Vec<LoadedObject>>();
            all.push(LoadedObject::of(&*info, all.is_empty()));
        }
        0
    }
    let mut all = Vec::<LoadedObject>::new();
    // SAFETY: `add` gets the type that it expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

impl LoadedObject {
    /// # Safety
    ///
    /// `info` is from the loader, and its object is loaded.
    #[allow(clippy::useless_conversion, reason = "the fields are narrower on a 32-bit host")]
    unsafe fn of(info: &libc::dl_phdr_info, is_program: bool) -> Self {
        // SAFETY: the caller's promise. The headers have no padding, and notes lie in a segment.
        unsafe {
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let mut identity =
                slice::from_raw_parts(info.dlpi_phdr.cast(), size_of_val(headers)).to_vec();
            let mut constant = Vec::new();
            for header in headers {
                let start = Addr::new(info.dlpi_addr.wrapping_add(header.p_vaddr).into());
                let span = Span::new(start, header.p_memsz as usize).unwrap_or_default();
                match header.p_type {
                    libc::PT_NOTE => identity.extend(crate::tools::bytes_of(span)),
                    libc::PT_LOAD if header.p_flags & libc::PF_W == 0 => constant.push(span),
                    _ => {}
                }
            }
            let path = if is_program { c"" } else { CStr::from_ptr(info.dlpi_name) };
            let bias = Addr::new(info.dlpi_addr.into());
            Self { path: path.to_bytes().into(), identity, bias, constant }
        }
    }
}

/// The bias of the object that has `identity`, which is loaded from `path` if need be.
pub(super) fn locate((path, identity): (&[u8], &[u8])) -> Result<Addr, String> {
    let find = || loaded_objects().into_iter().find(|it| it.identity == identity).map(|it| it.bias);
    if let Some(bias) = find() {
        return Ok(bias);
    }
    if path.is_empty() {
        return Err("the executor is another program; start it by Launcher::this_program".into());
    }
    dlopen(Some(&CString::new(path).map_err(|error| error.to_string())?))?;
    find().ok_or_else(|| format!("the executor has another version of {}", Escaped(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_is_found_only_by_its_very_identity() {
        let objects = loaded_objects();
        let library = objects.iter().find(|it| it.path.ends_with(b"/libc.so.6"));
        let cases = [(&objects[0], "another program")].into_iter();
        for (object, refusal) in cases.chain(library.zip(Some("another version"))) {
            assert_eq!(locate((&object.path, &object.identity)), Ok(object.bias));
            let mut other = object.identity.clone();
            *other.last_mut().unwrap() ^= 1;
            assert!(locate((&object.path, &other)).unwrap_err().contains(refusal));
        }
    }
}
