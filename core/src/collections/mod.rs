//! Containers on the core's allocator. Failing to grow is an ordinary error.

mod boxed;
mod bytes;
mod errors;
mod list;
mod pending;
mod shared;
mod text;
mod tree;

pub(crate) use boxed::Boxed;
pub use bytes::Bytes;
pub use errors::Errors;
pub use list::List;
pub(crate) use pending::{PendingTable, UnexpectedReply};
pub(crate) use shared::Shared;
pub use text::{Escaped, Text, write_truncated};
pub use tree::{Node, Tree};
