//! The ring buffer, and the messages in it. Clients, servers and byte streams all use this.
//!
//! Each ring is a single-producer, single-consumer queue of variable-length records. The textbook
//! queue has a tail index that the reader polls, so a message costs two cache misses, one for the
//! index and one for the data. Here each record begins with a sequence number, its *stamp*, as the
//! slots of Vyukov's bounded queue do. The reader polls that, so a short message costs one cache
//! miss. A *line* is 64 bytes. A *position* is a 32-bit count of lines, and wraps.
//!
//! - **Publishing.** A record is whole lines, and does not pass the end of the ring. Its stamp is
//!   its position. The writer stores that last, with release ordering.
//! - **False stamps.** Records vary in length, so old payload may lie where the next stamp will,
//!   and may look like it. Before the writer stamps a record, it overwrites any such word at the
//!   start of the following line, which is the only place where the reader looks next.
//! - **Reusing lines.** The reader *releases* what it has read, a quarter of the ring at a time, by
//!   storing its position. The writer reuses a line only after an acquire load has shown that.
//! - **Closing.** A reader that closes takes exactly the records whose writer was told of success.
//!   See [`ReaderState`](record::ReaderState).
//!
//! These rules keep an honest peer's messages whole. Memory safety rests on none of them: every
//! access is atomic and bounds-checked, and each shared word is loaded once and then validated.

mod layout;
mod message;
mod reader;
mod record;
mod writer;

pub use layout::{LayoutError, Limits, Port, Region, Word};
pub(super) use message::{ENVELOPE_LEN, Envelope, Inbox, LARGEST_IDLE_BUFFER, Received, Unsent};
pub(super) use reader::Reader;
pub(super) use record::{Kind, Record};
pub(super) use writer::{ReaderClosed, Writer};
