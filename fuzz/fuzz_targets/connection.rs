//! A whole connection over the fake platform. Nothing may panic, misuse a page or leak, and every
//! call of a connection that ends cleanly is answered.
//!
//! Addresses change from run to run, so the input names them by where the executor told of them.

#![no_main]

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::Display;
use std::io::Read;

use arbitrary::Arbitrary;
use jitport_core::connection::sps::{self, Encode, Expected, SeqOf};
use jitport_core::connection::{Channel, Ending, Limits, Services, Setup};
use jitport_core::internal::executor::{
    DylibManager, Launch, Loader, MemoryAccess, MemoryManager, names,
};
use jitport_core::internal::fake::{Event, Fake};
use jitport_core::platform::Addr;
use libfuzzer_sys::fuzz_target;

const PAGE: u64 = 4096;

#[derive(Arbitrary, Debug)]
enum Word {
    NewestSlab,
    Small(u8),
    Symbol(u8),
    InSlab { slab: u8, page: u8 },
    Any(u64),
}

/// What follows each address in a call that reads or writes memory.
#[derive(Clone, Copy)]
enum Operand {
    Nothing,
    Integer { len: usize },
    Bytes,
    End,
}

const ACCESSES: [(names::Renamed, Operand); 13] = [
    (names::WRITE_UINT8S, Operand::Integer { len: 1 }),
    (names::WRITE_UINT16S, Operand::Integer { len: 2 }),
    (names::WRITE_UINT32S, Operand::Integer { len: 4 }),
    (names::WRITE_UINT64S, Operand::Integer { len: 8 }),
    (names::WRITE_POINTERS, Operand::Integer { len: 8 }),
    (names::WRITE_BUFFERS, Operand::Bytes),
    (names::READ_UINT8S, Operand::Nothing),
    (names::READ_UINT16S, Operand::Nothing),
    (names::READ_UINT32S, Operand::Nothing),
    (names::READ_UINT64S, Operand::Nothing),
    (names::READ_POINTERS, Operand::Nothing),
    (names::READ_BUFFERS, Operand::End),
    (names::READ_STRINGS, Operand::Nothing),
];

#[derive(Arbitrary, Debug)]
struct Request {
    segments: Vec<(u8, Word, u16, Vec<u8>)>,
    actions: Vec<[(Word, Vec<Word>); 2]>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Reserve(u16),
    Initialize(Request),
    Finalize(Request),
    LoadOnePage { access: u8 },
    Access { function: u8, places: Vec<(Word, i8, u16)> },
    Deinitialize(Vec<Word>),
    Release(Vec<Word>),
    Call(Word, Vec<Word>),
    Frame { opcode: u8, sequence: u8, tag: u8, payload: Vec<u8> },
    Garbage(Vec<u8>),
    FailPlatformAfter(u8),
    LookUp { function: Word, instance_and_handle: Vec<Word>, names: Vec<(Vec<u8>, bool)> },
}

/// Has the libraries with an odd handle, and the symbols with a short name.
struct Libraries;

impl Loader for Libraries {
    fn open(&self, path: &[u8]) -> Result<Addr, impl Display> {
        path.first().map(|&handle| Addr::new(handle.into())).ok_or("no such library")
    }

    fn library(&self, handle: Addr) -> Option<impl Fn(&[u8]) -> Option<Addr>> {
        (handle.get() % 2 == 1).then_some(move |name: &[u8]| (name.len() < 4).then_some(handle))
    }
}

struct Controller {
    fake: Fake,
    steps: VecDeque<Step>,
    unread: VecDeque<u8>,
    symbols: Vec<(Vec<u8>, u64)>,
    slabs: Vec<u64>,
    unanswered: i64,
    /// Whether anything was sent whose effect on that count is unknown.
    lost_count: bool,
}

fn bytes_of(value: impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode(&mut |part| bytes.extend_from_slice(part));
    bytes
}

impl Controller {
    fn value(&self, word: &Word) -> u64 {
        match *word {
            Word::NewestSlab => *self.slabs.last().unwrap(),
            Word::Small(value) => value.into(),
            Word::Symbol(index) => self.symbols[usize::from(index) % self.symbols.len()].1,
            Word::InSlab { slab, page } => {
                let base = self.slabs[usize::from(slab) % self.slabs.len()];
                base.wrapping_add(u64::from(page % 16) * PAGE)
            }
            Word::Any(value) => value,
        }
    }

    fn packed(&self, words: &[Word]) -> Vec<u8> {
        words.iter().flat_map(|word| self.value(word).to_le_bytes()).collect()
    }

    fn send(&mut self, opcode: u64, sequence: u64, tag: u64, payload: &[u8]) {
        self.unanswered += i64::from(opcode == 3);
        self.unread.extend(bytes_of((32 + payload.len() as u64, opcode, sequence, tag)));
        self.unread.extend(payload);
    }

    fn find(&self, name: &str) -> u64 {
        self.symbols.iter().find(|it| it.0 == name.as_bytes()).unwrap().1
    }

    fn call_memory_manager(&mut self, name: &str, args: &[u8]) {
        let (function, instance) = (self.find(name), self.find(names::MEMORY_INSTANCE[0]));
        self.send(3, 0, function, &[&instance.to_le_bytes(), args].concat());
    }

    fn request(&mut self, name: &str, Request { segments, actions }: &Request) {
        let segments = segments.iter().map(|(flags, start, len, content)| {
            (flags % 17, self.value(start), u64::from(len % 9000), content)
        });
        let action = |(function, args): &(_, Vec<_>)| (self.value(function), self.packed(args));
        let actions = actions.iter().map(|[finalize, dealloc]| (action(finalize), action(dealloc)));
        self.call_memory_manager(name, &bytes_of((SeqOf(segments), SeqOf(actions))));
    }

    /// The fuzzer seldom finds these two steps by itself, and an access needs both before it.
    fn load_one_page(&mut self, access: u8) {
        let segments = vec![(access, Word::NewestSlab, PAGE as u16, b"text".to_vec())];
        self.steps.push_front(Step::Initialize(Request { segments, actions: Vec::new() }));
        self.play(Step::Reserve(PAGE as u16));
    }

    /// Each place is a little off its word, so that some straddle two pages.
    fn access(&mut self, function: u8, places: &[(Word, i8, u16)]) {
        let (name, operand) = ACCESSES[usize::from(function) % ACCESSES.len()];
        let mut args = bytes_of(places.len() as u64);
        for &(ref near, offset, number) in places {
            let start = self.value(near).wrapping_add_signed(offset.into());
            args.extend(bytes_of(start));
            args.extend(match operand {
                Operand::Nothing => Vec::new(),
                Operand::Integer { len } => u64::from(number).to_le_bytes()[..len].to_vec(),
                Operand::Bytes => bytes_of(vec![1_u8; usize::from(number % 9000)]),
                Operand::End => bytes_of(start.wrapping_add(number.into())),
            });
        }
        self.send(3, 1, self.find(name.released), &args);
    }

    fn play(&mut self, step: Step) {
        let list = |words: &[Word]| bytes_of(SeqOf(words.iter().map(|word| self.value(word))));
        match step {
            Step::Reserve(len) => {
                self.call_memory_manager(names::RESERVE[0], &bytes_of(u64::from(len)))
            }
            Step::Initialize(request) => self.request(names::INITIALIZE[0], &request),
            Step::Finalize(request) => self.request(names::FINALIZE, &request),
            Step::LoadOnePage { access } => self.load_one_page(access),
            Step::Access { function, places } => self.access(function, &places),
            Step::Deinitialize(keys) => {
                self.call_memory_manager(names::DEINITIALIZE[0], &list(&keys))
            }
            Step::Release(bases) => self.call_memory_manager(names::RELEASE[0], &list(&bases)),
            Step::Call(function, args) => {
                self.send(3, 1, self.value(&function), &self.packed(&args))
            }
            Step::LookUp { function, instance_and_handle, names } => {
                let args = [self.packed(&instance_and_handle), bytes_of(SeqOf(names.iter()))];
                self.send(3, 1, self.value(&function), &args.concat());
            }
            Step::Frame { opcode, sequence, tag, payload } => {
                self.send((opcode % 5).into(), (sequence % 4).into(), (tag % 3).into(), &payload);
            }
            Step::Garbage(bytes) => {
                self.lost_count = true;
                self.unread.extend(bytes);
            }
            Step::FailPlatformAfter(calls) => {
                self.lost_count = true;
                self.fake.fail_after((calls % 8).into(), 1);
            }
        }
    }
}

impl Channel for &mut Controller {
    type Error = Infallible;

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Infallible> {
        while self.unread.is_empty()
            && let Some(step) = self.steps.pop_front()
        {
            self.play(step);
        }
        Ok(self.unread.read(buffer).unwrap())
    }

    fn write_all(&mut self, mut bytes: &[u8]) -> Result<(), Infallible> {
        while let Ok((size, opcode)) = sps::decode::<(u64, u64)>(bytes) {
            let payload = &bytes.split_off(..size as usize).expect("whole frames")[32..];
            if opcode == 0 {
                let symbols = sps::decode::<Setup>(payload).unwrap().symbols;
                self.symbols = symbols.map(|(name, addr)| (name.into(), addr.get())).collect();
            } else if opcode == 2 {
                self.unanswered -= 1;
                if let Ok(Expected(Ok(base))) = sps::decode::<Expected<u64, ()>>(payload) {
                    self.slabs.push(base);
                }
            }
        }
        Ok(())
    }
}

fuzz_target!(|steps: Vec<Step>| {
    let fake = Fake::with_page_size(PAGE as usize);
    fake.limit_address_space(4 << 20);
    fake.on_call(|function, args| match function.get() % 4 {
        0 => Err("out of band".into()),
        1 => Ok(args.to_vec()),
        _ => Ok(vec![0]),
    });
    let mut services = Services::new(&fake);
    services.add_service(MemoryManager::new(&fake, fake.clone(), 64 * PAGE as usize)).unwrap();
    services.add_service(DylibManager::new(Libraries)).unwrap();
    services.add_service(MemoryAccess(Launch::Development)).unwrap();
    services
        .add_function("relay", |call| {
            call.controller().call(Addr::NULL, &[]).map_err(|error| call.error(error))
        })
        .unwrap();

    let mut controller = Controller {
        fake: fake.clone(),
        steps: steps.into(),
        unread: VecDeque::new(),
        symbols: Vec::new(),
        slabs: vec![0],
        unanswered: 0,
        lost_count: false,
    };
    let limits = Limits::new().max_frame_size(1 << 20).max_calls(16);
    // SAFETY: the fake runs no code, and lets the controller touch only its own segments.
    let outcome = unsafe { services.serve("triple", &mut controller, limits) };

    if matches!(outcome.unwrap().ending, Ending::Closed) && !controller.lost_count {
        assert_eq!(controller.unanswered, 0);
    }
    // What the platform will not take back stays with it.
    if !fake.take_events().contains(&Event::Failed("release")) {
        fake.assert_nothing_held();
    }
});
