//! What only Mach can tell about this process.

use std::{ptr, slice};

use jitport_core::platform::{Addr, PlatformError};
use mach2::kern_return::{KERN_ABORTED, KERN_SUCCESS, kern_return_t};
use mach2::mach_port::mach_port_deallocate;
use mach2::mach_types::thread_t;
use mach2::task::task_threads;
use mach2::traps::mach_task_self;
use mach2::vm::{mach_vm_deallocate, mach_vm_region};
use mach2::vm_region::{VM_REGION_BASIC_INFO_64, vm_region_basic_info_64};
use rustix::mm::ProtFlags;

unsafe extern "C" {
    fn thread_get_register_pointer_values(
        thread: thread_t,
        stack_pointer: *mut usize,
        count: *mut usize,
        values: *mut usize,
    ) -> kern_return_t;
}

/// Makes every thread pass through the kernel, which drops the instructions that its core has
/// fetched ahead. There is no call for that, but a thread is stopped while its registers are read.
pub(super) fn interrupt_every_thread() -> Result<(), PlatformError> {
    /// More than any CPU has.
    const REGISTERS: usize = 128;
    let (mut list, mut len) = (ptr::null_mut(), 0);
    // SAFETY: both results are writable.
    let status = unsafe { task_threads(mach_task_self(), &raw mut list, &raw mut len) };
    if status != KERN_SUCCESS {
        return Err(PlatformError::new("task_threads", status, "the threads cannot be listed"));
    }
    // SAFETY: the kernel has mapped a list that long, with at least this thread in it. The list and
    // a right to each thread are ours to give back.
    unsafe {
        let threads = slice::from_raw_parts(list, len as usize);
        for &thread in threads {
            let (mut stack_pointer, mut count, mut values) = (0, REGISTERS, [0; REGISTERS]);
            // A signal to the caller ends the wait before the thread has stopped. Any other failure
            // comes after it has, or is for a thread that has ended and has nothing to drop.
            while thread_get_register_pointer_values(
                thread,
                &raw mut stack_pointer,
                &raw mut count,
                values.as_mut_ptr(),
            ) == KERN_ABORTED
            {}
            mach_port_deallocate(mach_task_self(), thread);
        }
        let bytes = size_of_val(threads) as u64;
        mach_vm_deallocate(mach_task_self(), Addr::from_ptr(list).get(), bytes);
    }
    Ok(())
}

/// The end of the mapping that holds `addr`, and what it allows.
pub(super) fn region_at(addr: Addr) -> Option<(Addr, ProtFlags)> {
    let (mut start, mut len, mut unused) = (addr.get(), 0, 0);
    let mut info = vm_region_basic_info_64::default();
    let mut words = vm_region_basic_info_64::count();
    // SAFETY: any address may be asked about, and `info` is as long as `words` says.
    let status = unsafe {
        mach_vm_region(
            mach_task_self(),
            &raw mut start,
            &raw mut len,
            VM_REGION_BASIC_INFO_64,
            (&raw mut info).cast(),
            &raw mut words,
            &raw mut unused,
        )
    };
    // From a gap, the kernel moves on to the next mapping.
    let allowed = ProtFlags::from_bits_truncate(info.protection.cast_unsigned());
    (status == KERN_SUCCESS && start <= addr.get()).then(|| (Addr::new(start + len), allowed))
}
