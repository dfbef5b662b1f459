//! The service behind Cranelift's isolated module: code on a heap, and calls that fail alone.
//!
//! Only an executor that owns its process offers it, since it takes signals and ends the process
//! at a fault that it cannot catch. So its state is in statics. [`protocol`] lists its functions.

#![allow(unsafe_code, reason = "runs a trusted controller's code, and maps its memory")]

mod blocks;
mod calls;
mod mappings;
pub(crate) mod objects;
#[cfg_attr(
    not(feature = "controller"),
    allow(unreachable_pub, reason = "the controller exports it")
)]
pub(crate) mod protocol;

use jitport_core::connection::sps::{Expected, Status};
use jitport_core::connection::{PublishError, Services};
use jitport_core::platform::Addr;

pub(super) use blocks::{code_block_at, is_in_use};
pub(super) use calls::{call_on, current_call, stop};

use crate::Os;

pub(super) fn offer(services: &mut Services<Os>) -> Result<(), PublishError<Os>> {
    use protocol::names::*;
    services.add_function(ALLOCATE, |call| call.reply(Expected(blocks::allocate(call.args()?))))?;
    services.add_function(PUBLISH, |call| call.reply(Status(blocks::publish(call.args()?))))?;
    services.add_function(FREE, |call| call.reply(Status(blocks::free(call.args()?))))?;
    services.add_function(CALL, |call| calls::run(&call.args()?, |outcome| call.reply(outcome)))?;
    services.add_function(STOP, |call| {
        let (id, cause) = call.args()?;
        stop(id, cause);
        call.reply(())
    })?;
    services.add_symbol(CALL_HOST, Addr::from_ptr(calls::call_host as *const ()))?;
    services.add_function(LOCATE, |call| call.reply(Expected(objects::locate(call.args()?))))?;
    services.add_function(KEEP_VACANT, |call| call.reply(mappings::keep_vacant(call.args()?)))?;
    services.add_function(ADOPT, |call| call.reply(mappings::adopt_socket(call.args()?)))?;
    services.add_function(MAP, |call| call.reply(Expected(mappings::map(call.args()?))))?;
    services.add_function(UNMAP, |call| call.reply(Status(mappings::unmap(call.args()?))))
}
