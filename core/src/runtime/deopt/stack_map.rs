//! LLVM's `.llvm_stackmaps` section, version 3, in little-endian byte order.
//!
//! ```text
//! header     version: u8, reserved: [u8; 3], functions: u32, constants: u32, records: u32
//! function   address: u64, stack size: u64, records: u64
//! constant   u64
//! record     id: u64, offset: u32, reserved: u16, locations: u16, each location, padding to 8,
//!            reserved: u16, live-outs: u16, each live-out, padding to 8
//! location   kind: u8, reserved: u8, size: u16, register: u16, reserved: u16, offset: i32
//! live-out   register: u16, reserved: u8, size: u8
//! ```

use super::{Architecture, ExitError, Location, StackMapError};
use crate::platform::Addr;

const VERSION: u8 = 3;

type RawFunction = [u8; 24];
type RawLocation = [u8; 12];

/// The `N` bytes at `offset` in a structure of fixed size.
fn field<const N: usize>(structure: &[u8], offset: usize) -> [u8; N] {
    core::array::from_fn(|index| structure[offset + index])
}

/// What is left of a section.
#[derive(Clone, Copy, Debug)]
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take<const N: usize>(
        &mut self,
        count: impl Into<u32>,
        what: &'static str,
    ) -> Result<&'a [[u8; N]], StackMapError> {
        let len = (count.into() as usize).checked_mul(N);
        let bytes = len.and_then(|len| self.0.split_off(..len));
        Ok(bytes.ok_or(StackMapError::Truncated(what))?.as_chunks().0)
    }

    fn record(&mut self, context: Context<'a>) -> Result<Record<'a>, StackMapError> {
        let head = &self.take::<16>(1u32, "records")?[0];
        let count = u16::from_le_bytes(field(head, 14));
        let locations = self.take(count, "locations")?;
        self.take::<4>(count % 2, "locations")?;
        let count = u16::from_le_bytes(field(&self.take::<4>(1u32, "live-outs")?[0], 2));
        let live_outs = self.take(count, "live-outs")?;
        self.take::<4>(1 - count % 2, "live-outs")?;
        let (id, offset) = (u64::from_le_bytes(field(head, 0)), u32::from_le_bytes(field(head, 8)));
        Ok(Record { id, offset, operands: Operands { context, locations }, live_outs })
    }
}

/// What it takes to understand a location.
#[derive(Clone, Copy, Debug)]
struct Context<'a> {
    architecture: Architecture,
    constants: &'a [[u8; 8]],
}

impl Context<'_> {
    fn operand(self, raw: &RawLocation) -> Result<Operand, StackMapError> {
        let (dwarf, offset) =
            (u16::from_le_bytes(field(raw, 4)), i32::from_le_bytes(field(raw, 8)));
        let register = self.architecture.register(dwarf).ok_or(ExitError::NotCaptured(dwarf));
        let location = match raw[0] {
            1 if offset != 0 => Err(ExitError::PartOfRegister { register: dwarf, bit: offset }),
            1 => register.map(Location::Register),
            2 => register.map(|base| Location::Address(base, offset)),
            3 => register.map(|base| Location::Stack(base, offset)),
            4 => Ok(Location::Constant(i64::from(offset).cast_unsigned())),
            5 => {
                let (index, constants) = (offset.cast_unsigned(), self.constants.len());
                let bits = self.constants.get(index as usize);
                let bits = bits.ok_or(StackMapError::NoSuchConstant { index, constants })?;
                Ok(Location::Constant(u64::from_le_bytes(*bits)))
            }
            kind => return Err(StackMapError::LocationKind(kind)),
        };
        Ok(Operand { location, size: u16::from_le_bytes(field(raw, 2)) })
    }
}

/// A stack map that has been checked whole. It borrows the section and allocates nothing.
#[derive(Clone, Copy, Debug)]
pub struct StackMap<'a> {
    context: Context<'a>,
    functions: &'a [RawFunction],
    records: Reader<'a>,
    rest: &'a [u8],
}

impl<'a> StackMap<'a> {
    /// Checks the stack map at the start of `section`, which was compiled for `architecture`.
    pub fn parse(section: &'a [u8], architecture: Architecture) -> Result<Self, StackMapError> {
        if let Some(&version) = section.first().filter(|&&version| version != VERSION) {
            return Err(StackMapError::Version(version));
        }
        let mut reader = Reader(section);
        let header = &reader.take::<16>(1u32, "header")?[0];
        let [functions, constants, records] =
            [4, 8, 12].map(|offset| u32::from_le_bytes(field(header, offset)));
        let functions = reader.take(functions, "functions")?;
        let context = Context { architecture, constants: reader.take(constants, "constants")? };

        let claimed = functions.iter().map(record_count).fold(0, u64::saturating_add);
        if claimed != records.into() {
            return Err(StackMapError::RecordCount { records, claimed });
        }
        let first_record = reader;
        for _ in 0..records {
            let mut locations = reader.record(context)?.operands.locations.iter();
            locations.try_for_each(|raw| context.operand(raw).map(drop))?;
        }
        Ok(Self { context, functions, records: first_record, rest: reader.0 })
    }

    /// The functions that have records, in the order in which they were compiled.
    pub fn functions(&self) -> impl ExactSizeIterator<Item = MappedFunction<'a>> + use<'a> {
        let (context, mut records) = (self.context, self.records);
        self.functions.iter().map(move |raw| {
            let function = MappedFunction { context, raw, records };
            for _ in 0..record_count(raw) {
                // `parse` has read these once already.
                let _ = records.record(context);
            }
            function
        })
    }

    /// The bytes after this stack map. A linker puts those of several objects end to end.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

fn record_count(function: &RawFunction) -> u64 {
    u64::from_le_bytes(field(function, 16))
}

/// A function in a [`StackMap`].
#[derive(Clone, Copy, Debug)]
pub struct MappedFunction<'a> {
    context: Context<'a>,
    raw: &'a RawFunction,
    records: Reader<'a>,
}

impl<'a> MappedFunction<'a> {
    /// Its address, once the section has been relocated.
    pub fn addr(&self) -> Addr {
        Addr::new(u64::from_le_bytes(field(self.raw, 0)))
    }

    /// The size of its frame, unless that varies.
    pub fn stack_size(&self) -> Option<u64> {
        Some(u64::from_le_bytes(field(self.raw, 8))).filter(|&size| size != u64::MAX)
    }

    /// Its records.
    pub fn records(&self) -> impl Iterator<Item = Record<'a>> + use<'a> {
        let Self { context, raw, mut records } = *self;
        (0..record_count(raw)).map_while(move |_| records.record(context).ok())
    }
}

/// What LLVM recorded at a stackmap, a patchpoint, a statepoint or a deoptimize call.
#[derive(Clone, Debug)]
pub struct Record<'a> {
    id: u64,
    offset: u32,
    operands: Operands<'a>,
    live_outs: &'a [[u8; 4]],
}

impl<'a> Record<'a> {
    /// The id that the compiler gave it. All deoptimize calls have the same, unless each has a
    /// `"statepoint-id"` attribute.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How far into its function it is: where a stackmap or a patchpoint starts, or where a
    /// statepoint or a deoptimize call returns.
    pub fn offset(&self) -> u32 {
        self.offset
    }

    /// The live values of a stackmap or a patchpoint. With `anyregcc`, the result and the
    /// arguments come first.
    pub fn operands(&self) -> Operands<'a> {
        self.operands.clone()
    }

    /// The values in the `"deopt"` bundle of a deoptimize call or a statepoint. They follow three
    /// constants, the last of which is their number.
    pub fn deopt_operands(&self) -> Result<Operands<'a>, StackMapError> {
        let mut operands = self.operands();
        let mut constant = || match operands.next()?.location {
            Ok(Location::Constant(number)) => usize::try_from(number).ok(),
            _ => None,
        };
        let count = constant().and(constant()).and(constant());
        let locations = count.and_then(|count| operands.locations.get(..count));
        let locations = locations.ok_or(StackMapError::NotDeoptimize { id: self.id })?;
        Ok(Operands { locations, ..operands })
    }

    /// The DWARF number and size of each register that code put in a patchpoint must preserve.
    pub fn live_outs(&self) -> impl ExactSizeIterator<Item = (u16, usize)> + use<'a> {
        self.live_outs.iter().map(|raw| (u16::from_le_bytes(field(raw, 0)), raw[3].into()))
    }
}

/// Values of a [`Record`], in order.
#[derive(Clone, Debug)]
pub struct Operands<'a> {
    context: Context<'a>,
    locations: &'a [RawLocation],
}

impl Iterator for Operands<'_> {
    type Item = Operand;

    fn next(&mut self) -> Option<Operand> {
        self.context.operand(self.locations.split_off_first()?).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.locations.len(), Some(self.locations.len()))
    }
}

impl ExactSizeIterator for Operands<'_> {}

/// A value of a [`Record`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    location: Result<Location, ExitError>,
    size: u16,
}

impl Operand {
    /// Where LLVM put it, unless that is somewhere that is not captured.
    pub fn location(&self) -> Result<Location, ExitError> {
        self.location
    }

    /// The size of that place in bytes, which may be more than the value's.
    pub fn size(&self) -> usize {
        self.size.into()
    }
}
