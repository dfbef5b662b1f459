//! The types of each service's arguments and result, for showing them.

use std::fmt::{self, Debug};

use jitport_core::connection::sps::{self, Decode, DecodeError, Expected, Seq, Status};
use jitport_core::internal::Escaped;
use jitport_core::internal::executor::names;
use jitport_core::platform::{Addr, Span};

type Actions<'a> = Seq<'a, ((Addr, Blob<'a>), (Addr, Blob<'a>))>;
type Request<'a> = (Addr, Seq<'a, (u8, Addr, u64, Blob<'a>)>, Actions<'a>);
type SharedRequest<'a> = (Addr, Addr, Seq<'a, (u8, Addr, u64)>, Actions<'a>);
type Names<'a> = Seq<'a, (Blob<'a>, bool)>;
type Or<'a, T> = Expected<T, Blob<'a>>;

/// Bytes, shown as text if they are, and otherwise only by their first few.
pub(super) struct Blob<'a>(&'a [u8]);

impl<'a> Decode<'a> for Blob<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Decode::decode(input).map(Self)
    }
}

impl Debug for Blob<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match str::from_utf8(self.0) {
            Ok(text) if text.len() <= 1024 && !text.contains('\0') => text.fmt(f),
            _ => {
                write!(f, "<{} bytes:", self.0.len())?;
                self.0.iter().take(16).try_for_each(|byte| write!(f, " {byte:02x}"))?;
                f.write_str(if self.0.len() > 16 { " ...>" } else { ">" })
            }
        }
    }
}

pub(super) fn show<'a, T: Decode<'a> + Debug>(bytes: &'a [u8]) -> String {
    sps::decode::<T>(bytes).map_or_else(|_| opaque(bytes), |value| format!("{value:?}"))
}

fn opaque(bytes: &[u8]) -> String {
    format!("{:?}", Blob(bytes))
}

type Show = fn(&[u8]) -> String;

/// How to show the arguments and the result of the function of this name. The first row with a part
/// of the name applies. A part leaves out its first letter where LLVM writes that in either case.
pub(super) fn signature(name: &str) -> (Show, Show) {
    macro_rules! first_named {
        ($($($part:literal)|+ => $args:ty, $result:ty;)*) => {
            $(if [$($part),+].iter().any(|part| name.contains(part)) {
                return (|bytes| show::<$args>(bytes), |bytes| show::<$result>(bytes));
            })*
        };
    }
    first_named! {
        "Map_create" | "Manager_create" => (), Or<Addr>;
        "_reserve" => (Addr, u64), Or<Addr>;
        "_Reserve" => (Addr, u64), Or<(Addr, Blob)>;
        "_initialize" => Request, Or<Addr>;
        "_finalize" => Request, Status<Blob>;
        "_Initialize" => SharedRequest, Or<Addr>;
        "einitialize" | "elease" | "_deallocate" => (Addr, Seq<Addr>), Status<Blob>;
        "Manager_open" | "Manager_load" => (Addr, Blob, u64), Or<Addr>;
        "_lookup_wrapper" => (Addr, Addr, Names), Or<Seq<(Addr, u16)>>;
        "_resolve_wrapper" => (Addr, Names), Or<Seq<Option<(Addr, u16)>>>;
        "Manager_lookup" => (Addr, Addr, Names), Or<Seq<Option<Addr>>>;
        "write_uint8s" => Seq<(Addr, u8)>, ();
        "write_uint16s" => Seq<(Addr, u16)>, ();
        "write_uint32s" => Seq<(Addr, u32)>, ();
        "write_uint64s" | "write_pointers" => Seq<(Addr, Addr)>, ();
        "write_buffers" => Seq<(Addr, Blob)>, ();
        "read_uint8s" => Seq<Addr>, Seq<u8>;
        "read_uint16s" => Seq<Addr>, Seq<u16>;
        "read_uint32s" => Seq<Addr>, Seq<u32>;
        "read_uint64s" | "read_pointers" => Seq<Addr>, Seq<Addr>;
        "read_buffers" => Seq<Span>, Seq<Blob>;
        "read_strings" => Seq<Addr>, Seq<Blob>;
        "run_as_main" | "call_main" => (Addr, Seq<Blob>), i64;
        "run_as_void" | "call_int32_void" => Addr, i32;
        "run_as_int" | "call_int32_int32" => (Addr, i32), i32;
        "call_void_void" => Addr, ();
        "EHFrame" | "GDB" => Span, Status<Blob>;
    }
    (opaque, opaque)
}

/// The functions that a request to load code runs as actions.
pub(super) fn action_functions(name: &str, args: &[u8]) -> Vec<Addr> {
    let actions = if name == names::FINALIZE || names::INITIALIZE.contains(&name) {
        sps::decode::<Request>(args).ok().map(|request| request.2)
    } else if name.ends_with("_Initialize") {
        sps::decode::<SharedRequest>(args).ok().map(|request| request.3)
    } else {
        None
    };
    actions.into_iter().flatten().flat_map(|(finalize, dealloc)| [finalize.0, dealloc.0]).collect()
}

/// The symbols that a look-up asks for.
pub(super) fn wanted_symbols(name: &str, args: &[u8]) -> Vec<String> {
    let set = if name == names::RESOLVE[0] {
        sps::decode::<(Addr, Names)>(args).ok().map(|args| args.1)
    } else if name == names::RESOLVE[1] || name == names::LOOKUP {
        sps::decode::<(Addr, Addr, Names)>(args).ok().map(|args| args.2)
    } else {
        None
    };
    set.into_iter().flatten().map(|(Blob(symbol), _)| Escaped(symbol).to_string()).collect()
}

/// The answers of a look-up, with zero for a symbol that is missing.
pub(super) fn found_addresses(name: &str, result: &[u8]) -> Vec<Addr> {
    fn each<'a, T: Decode<'a>>(result: &'a [u8], addr: fn(T) -> Option<Addr>) -> Vec<Addr> {
        let answers = sps::decode::<Or<Seq<T>>>(result).ok().and_then(|answers| answers.0.ok());
        answers.into_iter().flatten().map(|answer| addr(answer).unwrap_or_default()).collect()
    }
    match name {
        names::LOOKUP => each(result, |(addr, _): (Addr, u16)| Some(addr)),
        _ if name == names::RESOLVE[0] => each(result, |it: Option<(Addr, u16)>| Some(it?.0)),
        _ if name == names::RESOLVE[1] => each(result, |addr| addr),
        _ => Vec::new(),
    }
}
