//! Any bytes as a stack map and an unwind table, and any description of an exit. Whatever is
//! accepted must read back as it was given, and decode against any registers and stack.

#![no_main]

use arbitrary::Arbitrary;
use jitport_core::internal::fake::Fake;
use jitport_core::platform::Addr;
use jitport_core::runtime::FrameState;
use jitport_core::runtime::deopt::{
    Architecture, Epilogue, Exit, ExitDraft, Exits, Location, Operands, Ownership, Registers,
    Representation, StackMap, Stopped, Value,
};
use libfuzzer_sys::fuzz_target;

const STACK: u64 = 0x1000;

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    is_x86: bool,
    steps: Vec<Step<'a>>,
    section: Section<'a>,
}

#[derive(Arbitrary, Debug)]
enum Section<'a> {
    Any(&'a [u8]),
    /// Records after a sound header, which chance alone seldom gets past.
    Records {
        count: u8,
        bytes: &'a [u8],
    },
}

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Value {
        kind: u8,
        register: u8,
        number: i32,
        meaning: u8,
    },
    Constant(u64, u8),
    Stored(u8),
    Import {
        record: u8,
        is_deoptimize: bool,
        meaning: u8,
    },
    Frame {
        state: u8,
        offset: u32,
        locals: Vec<Option<u8>>,
        stack: Vec<Option<u8>>,
    },
    Guilty(u8),
    ReturnOffset(u8),
    AnyUnwindTable(&'a [u8], u16),
    /// Instructions in an entry that is sound, but for one byte.
    UnwindInstructions(&'a [u8], u8, (u8, u8)),
    FailAllocation(u8),
    Finish,
    Abandon,
}

impl Section<'_> {
    fn bytes(&self) -> Vec<u8> {
        match *self {
            Self::Any(bytes) => bytes.to_vec(),
            Self::Records { count, bytes } => {
                let header = [3, 1, 1, count.into()].map(u32::to_le_bytes).concat();
                let tables = [0x4000, 32, count.into(), 1 << 40].map(u64::to_le_bytes).concat();
                [&header, &tables, bytes].concat()
            }
        }
    }
}

fn eh_frame(instructions: &[u8]) -> Vec<u8> {
    let entry = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    let common = entry(&[0, 0, 0, 0, 1, 0, 1, 0x78, 16, 0x0c, 7, 8, 0x90, 1]);
    let head = [&(common.len() as u32 + 4).to_le_bytes()[..], &[0; 8], &[0x7f; 8]].concat();
    [common, entry(&[&head, instructions].concat())].concat()
}

fn meaning(byte: u8) -> (Representation, Ownership) {
    use Representation::*;
    let all = [Object, Bool, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64, V128];
    let ownerships = [Ownership::Uncounted, Ownership::Borrowed, Ownership::Owned];
    (all[usize::from(byte) % 13], ownerships[usize::from(byte / 13) % 3])
}

type Slots = Vec<Option<u16>>;

/// What the steps that succeeded have said of an exit.
#[derive(Debug, Default, PartialEq)]
struct Said {
    values: Vec<(Location, (Representation, Ownership))>,
    frames: Vec<(FrameState, u32, Slots, Slots)>,
    guilty: Option<u16>,
    return_offset: Option<u32>,
    epilogue: Option<Epilogue>,
}

impl Said {
    fn by(exit: Exit<'_, Fake>) -> Self {
        let frames = exit.frames().map(|frame| {
            let (locals, stack) = (frame.locals().collect(), frame.stack().collect());
            (frame.state(), frame.bytecode_offset(), locals, stack)
        });
        let values = exit.values().map(|it| (it.location, (it.representation, it.ownership)));
        Self {
            values: values.collect(),
            frames: frames.collect(),
            guilty: exit.guilty(),
            return_offset: exit.return_offset(),
            epilogue: exit.epilogue().cloned(),
        }
    }

    fn value(&mut self, draft: &mut ExitDraft<Fake>, location: Location, byte: u8) -> Option<()> {
        let number = draft.value(location, meaning(byte).0, meaning(byte).1).ok()?;
        assert_eq!(usize::from(number), self.values.len());
        self.values.push((location, meaning(byte)));
        Some(())
    }

    fn import(&mut self, draft: &mut ExitDraft<Fake>, operands: Operands, byte: u8) -> Option<()> {
        assert_eq!(operands.clone().count(), operands.len());
        draft.import(operands.clone(), &vec![meaning(byte); operands.len()]).ok()?;
        self.values.extend(operands.map(|operand| (operand.location().unwrap(), meaning(byte))));
        Some(())
    }

    fn take(&mut self, step: &Step, draft: &mut ExitDraft<Fake>, scene: &Scene) -> Option<()> {
        let slots = |slots: &[Option<u8>]| slots.iter().map(|it| it.map(u16::from)).collect();
        match *step {
            Step::Value { kind, register, number, meaning } => {
                let register = scene.architecture.register(register.into())?;
                let location = match kind % 5 {
                    0 => Location::Register(register),
                    1 => Location::Stack(register, number),
                    2 => Location::Address(register, number),
                    3 => Location::Stored(number as u32),
                    _ => Location::Dead,
                };
                self.value(draft, location, meaning)?;
            }
            Step::Constant(bits, meaning) => {
                self.value(draft, Location::Constant(bits), meaning)?
            }
            Step::Stored(byte) => {
                let (_, offset) = draft.stored(meaning(byte).0, meaning(byte).1).ok()?;
                self.values.push((Location::Stored(offset), meaning(byte)));
            }
            Step::Import { record, is_deoptimize, meaning } => {
                let record =
                    scene.map?.functions().flat_map(|it| it.records()).nth(record.into())?;
                let operands =
                    if is_deoptimize { record.deopt_operands().ok()? } else { record.operands() };
                self.import(draft, operands, meaning)?;
            }
            Step::Frame { state, offset, ref locals, ref stack } => {
                let (locals, stack): (Slots, Slots) = (slots(locals), slots(stack));
                let state = FrameState::new(state.into());
                draft.frame(state, offset, locals.clone(), stack.clone()).ok()?;
                self.frames.push((state, offset, locals, stack));
            }
            Step::Guilty(value) => {
                draft.guilty(value.into()).ok()?;
                self.guilty = Some(value.into());
            }
            Step::ReturnOffset(offset) => {
                draft.return_offset(offset.into()).ok()?;
                self.return_offset = Some(offset.into());
            }
            Step::AnyUnwindTable(bytes, at) => {
                draft.epilogue(self.epilogue.insert(scene.epilogue(bytes, at)?).clone());
            }
            Step::UnwindInstructions(bytes, at, (index, byte)) => {
                let mut section = eh_frame(bytes);
                section.iter_mut().skip(index.into()).take(1).for_each(|old| *old = byte);
                let epilogue = scene.epilogue(&section, at.into())?;
                draft.epilogue(self.epilogue.insert(epilogue).clone());
            }
            Step::FailAllocation(successes) => scene.platform.fail_after(successes.into(), 12),
            Step::Finish | Step::Abandon => {}
        }
        Some(())
    }
}

struct Scene<'a> {
    platform: Fake,
    architecture: Architecture,
    map: Option<StackMap<'a>>,
}

impl Scene<'_> {
    fn epilogue(&self, section: &[u8], return_address: u16) -> Option<Epilogue> {
        let return_address = Addr::new(return_address.into());
        Epilogue::from_eh_frame(self.architecture, section, Addr::new(0), return_address).ok()
    }
}

fn decode(exit: Exit<'_, Fake>) {
    let stack: [u8; 256] = std::array::from_fn(|index| index as u8);
    let before = Registers { general: [STACK + 128; _], ..Registers::default() };
    let mut registers = before.clone();
    let mut stopped = Stopped::with_stack(&mut registers, Addr::new(STACK), &stack);

    let values: Vec<_> = exit.read(&stopped).collect();
    let is_counted = |number: u16| {
        exit.value(number).unwrap().ownership != Ownership::Uncounted
            && matches!(values[usize::from(number)], Ok(Value::Object(Some(_))))
    };
    let slots = exit.frames().flat_map(|frame| frame.locals().chain(frame.stack())).flatten();
    let needed = slots.filter(|&number| is_counted(number)).count();
    let owned = (0..).zip(exit.values()).filter(|(_, value)| value.ownership == Ownership::Owned);
    let held = owned.filter(|&(number, _)| is_counted(number)).count();
    let (mut retained, mut released) = (0, 0);
    match exit.transfer_references(&stopped, |_| retained += 1, |_| released += 1) {
        Ok(()) => assert_eq!(held + retained, needed + released),
        Err(_) => assert_eq!((retained, released), (0, 0)),
    }

    for (value, read) in exit.values().zip(exit.read(&stack[..])) {
        let is_stored = matches!(value.location, Location::Stored(_));
        assert!(read.is_ok() || !is_stored || exit.stored_len() > stack.len());
    }
    if stopped.return_to_caller(exit, 1).is_err() {
        assert_eq!(registers, before);
    }
}

fuzz_target!(|input: Input| {
    let architecture = if input.is_x86 { Architecture::X86_64 } else { Architecture::Aarch64 };
    let section = input.section.bytes();
    let map = StackMap::parse(&section, architecture).ok();
    if let (Some(map), &Section::Records { count, .. }) = (map, &input.section) {
        assert_eq!(map.functions().flat_map(|it| it.records()).count(), count.into());
    }

    let scene = Scene { platform: Fake::with_page_size(256), architecture, map };
    let (mut exits, mut finished) = (Exits::new(&scene.platform), Vec::new());
    for steps in input.steps.split_inclusive(|step| matches!(step, Step::Finish | Step::Abandon)) {
        let Ok(mut draft) = exits.draft(0) else { continue };
        let mut said = Said::default();
        for step in steps {
            said.take(step, &mut draft, &scene);
        }
        if !matches!(steps, [.., Step::Abandon]) && draft.finish().is_ok() {
            finished.push(said);
        }
    }
    assert_eq!(exits.iter().map(Said::by).collect::<Vec<_>>(), finished);
    for exit in exits.iter() {
        if let Some(offset) = exit.return_offset() {
            assert_eq!(exits.at_return_offset(offset).map(Exit::index), Some(exit.index()));
        }
        decode(exit);
    }
    scene.platform.recover();
    drop(exits);
    scene.platform.assert_nothing_held();
});
