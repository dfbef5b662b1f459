//! The ring buffer, and the messages in it. Clients, servers and byte streams all use this.
//!
//! Each ring is a single-producer, single-consumer queue of variable-length records. The textbook
//! queue has a tail index that the reader polls, so a message costs two cache misses, one for the
//! index and one for the data. Here each record begins with a sequence number, its *stamp*, as the
//! slots of Vyukov's bounded queue do. The reader polls that, so a short message costs one cache
//! miss. A *line* is 64 bytes, and a *cell* 16. A *position* is a 32-bit count of cells, and wraps.
//!
//! - **Publishing.** A record is whole cells, and does not pass the end of the ring. Its stamp is
//!   its position. The writer stores that last, with release ordering.
//! - **False stamps.** Records vary in length, so old payload may lie where the next stamp will,
//!   and may look like it. Before the writer stamps a record, it overwrites any such word at the
//!   following position, which is the only place in the ring where the reader looks next.
//! - **Reusing lines.** The reader *releases* what it has read, a quarter of the ring at a time, by
//!   storing its position. The writer reuses a line only after an acquire load has shown that the
//!   reader is past all of it.
//! - **The call line.** Both rings share one more line, so that a short call and its reply move one
//!   line and not two. The client may write it first, and after that the side that has read it last.
//!   A record there takes no room in the ring. Its stamp names the position that it comes before, so
//!   the reader looks there after it has looked at the ring, and keeps the order.
//! - **Loans.** A message may lie outside the ring, with a record that says where. See [`loan`].
//! - **Closing.** A reader that closes takes exactly the records whose writer was told of success.
//!   See [`ReaderState`](record::ReaderState).
//!
//! These rules keep an honest peer's messages whole. Memory safety rests on none of them: every
//! access is atomic and bounds-checked, and each shared word is loaded once and then validated.

mod layout;
mod loan;
mod message;
mod reader;
mod record;
mod writer;

pub(super) use layout::HAS_SHORTCUTS;
pub use layout::{LayoutError, Limits, Port, Region, Word};
pub(super) use loan::{Loan, Returns};
pub(super) use message::{
    ENVELOPE_LEN, Envelope, Inbox, LARGEST_IDLE_BUFFER, Received, SHORT_LEN, Short, Unsent,
};
pub(super) use reader::Reader;
pub(super) use record::{Kind, Record};
pub(super) use writer::{ReaderClosed, ReplyLine, Writer};
