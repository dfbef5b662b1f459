//! Random requests against a plain model, with each platform call failing in turn.

use std::collections::BTreeMap;
use std::vec::Vec;

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::testing::seeded;

const INJECTED: i32 = 77;

#[derive(Clone, Debug)]
enum Step {
    Reserve { pages: usize },
    Initialize { slab: Index, parts: Vec<Part>, actions: Vec<Fails> },
    Deinitialize(Vec<Index>),
    Release(Vec<Index>),
}

/// A segment, in pages from its slab's base. It ends half way through its last page.
#[derive(Clone, Debug)]
struct Part {
    first: usize,
    pages: usize,
    access: Access,
    standard: bool,
}

#[derive(Clone, Copy, Debug)]
struct Fails {
    finalize: bool,
    dealloc: bool,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    use prop::bool::weighted;
    use prop::collection::vec;
    let part =
        (0..6usize, 1..3usize, 0..8u8, weighted(0.8)).prop_map(|(first, pages, bits, standard)| {
            Part { first, pages, access: Access::from_bits_retain(bits), standard }
        });
    let fails =
        (weighted(0.1), weighted(0.1)).prop_map(|(finalize, dealloc)| Fails { finalize, dealloc });
    let step = prop_oneof![
        2 => (3..11usize).prop_map(|pages| Step::Reserve { pages }),
        6 => (any::<Index>(), vec(part, 1..3), vec(fails, 0..4))
            .prop_map(|(slab, parts, actions)| Step::Initialize { slab, parts, actions }),
        2 => vec(any::<Index>(), 1..3).prop_map(Step::Deinitialize),
        1 => vec(any::<Index>(), 1..3).prop_map(Step::Release),
    ];
    vec(step, 1..24)
}

struct ModelRegion {
    key: Addr,
    slab: Span,
    segments: Vec<(Span, Access)>,
    mark: u8,
    deallocs: Vec<(u64, bool)>,
}

/// The map, beside what it should hold.
struct Model {
    fake: Fake,
    page: usize,
    journal: Journal,
    map: SlabMap<Fake, Journal>,
    slabs: Vec<Span>,
    /// Oldest first.
    regions: Vec<ModelRegion>,
    names: u64,
    /// Whether the injected failure has been returned, after which free pages are in doubt.
    refused: bool,
}

impl Model {
    /// How many of the errors the model should have foreseen, noting the injected one.
    fn foreseeable(&mut self, errors: Option<Errors<SlabError<()>, Fake>>) -> (usize, bool) {
        let all: Vec<_> = errors.iter().flat_map(Errors::iter).collect();
        let injected = |error: &&&SlabError<()>| matches!(error, SlabError::Platform(refusal) if refusal.code() == INJECTED);
        let refusals = all.iter().filter(injected).count();
        // The failure may have struck the list of errors itself, which then counts what it lost.
        let lost = errors.as_ref().map_or(0, Errors::lost);
        self.refused |= refusals > 0;
        (all.len() + lost - refusals, refusals > 0)
    }

    fn reserve(&mut self, pages: usize) {
        match self.map.reserve(pages * self.page - 1) {
            Ok(slab) => {
                assert_eq!(slab.len(), pages * self.page);
                assert!(self.slabs.iter().all(|other| !other.overlaps(slab)));
                self.slabs.push(slab);
            }
            Err(SlabError::Platform(refusal)) => assert_eq!(refusal.code(), INJECTED),
            Err(error) => assert!(matches!(error, SlabError::OutOfReach { .. }), "{error:?}"),
        }
    }

    fn initialize(&mut self, slab: Span, parts: &[Part], fails: &[Fails]) {
        let page = self.page;
        let span = |part: &Part| at(slab, part.first * page, part.pages * page - page / 2);
        let key = parts.iter().filter(|part| part.standard).map(|part| span(part).start()).min();
        let slab = key.and_then(|key| self.slabs.iter().copied().find(|slab| slab.contains(key)));
        let mut used: Vec<Span> =
            self.regions.iter().flat_map(|region| &region.segments).map(|used| used.0).collect();
        let well_formed = parts.iter().map(span).all(|span| {
            let fits = slab.is_some_and(|slab| slab.covers(span));
            let free = used.iter().all(|other| !other.overlaps(span));
            used.push(span);
            fits && free
        });

        self.names += 10;
        let (names, content) = (self.names, [self.names as u8 | 1; 3]);
        let segment = |part: &Part| {
            let lifetime = if part.standard { Lifetime::Standard } else { Lifetime::FinalizeOnly };
            Segment::new(span(part), part.access, &content).with_lifetime(lifetime)
        };
        let named = || (names..).step_by(2).zip(fails);
        let actions: Vec<_> = named()
            .map(|(name, fails)| ActionPair {
                finalize: action(name, fails.finalize),
                dealloc: action(name + 1, fails.dealloc),
            })
            .collect();
        let outcome = self.map.initialize(&parts.iter().map(segment).collect::<Vec<_>>(), &actions);

        let done = fails.iter().position(|fails| fails.finalize).unwrap_or(fails.len());
        let mut expected: Vec<u64> = named().take(done + 1).map(|(name, _)| name).collect();
        let deallocs: Vec<_> =
            named().take(done).map(|(name, it)| (name + 1, it.dealloc)).collect();
        let journal = self.journal.0.take();
        match outcome {
            Ok(got) => {
                assert!(well_formed && done == fails.len());
                assert_eq!((Some(got), journal), (key, expected));
                let standard = parts.iter().filter(|part| part.standard);
                let segments = standard.map(|part| (span(part), part.access)).collect();
                let (slab, mark) = (slab.unwrap(), content[0]);
                self.regions.push(ModelRegion { key: got, slab, segments, mark, deallocs });
            }
            Err(errors) => {
                let (count, refused) = self.foreseeable(Some(errors));
                if !well_formed || (refused && journal.is_empty()) {
                    assert_eq!((count, journal), (usize::from(!refused), Vec::new()));
                    return;
                }
                assert!(refused || done < fails.len());
                expected.extend(deallocs.iter().rev().map(|dealloc| dealloc.0));
                let failures = deallocs.iter().filter(|dealloc| dealloc.1).count();
                assert_eq!(
                    (count, journal),
                    (usize::from(done < fails.len()) + failures, expected)
                );
            }
        }
    }

    /// Checks that exactly the regions in `ended`, in that order, were undone.
    fn check_ended(
        &mut self,
        outcome: Result<(), Errors<SlabError<()>, Fake>>,
        ended: &[ModelRegion],
        unknown: usize,
    ) {
        let deallocs = || ended.iter().flat_map(|region| region.deallocs.iter().rev());
        assert_eq!(self.journal.0.take(), deallocs().map(|it| it.0).collect::<Vec<_>>());
        assert_eq!(
            self.foreseeable(outcome.err()).0,
            unknown + deallocs().filter(|it| it.1).count()
        );
    }

    fn deinitialize(&mut self, keys: &[Addr]) {
        let mut ended = Vec::new();
        for &key in keys.iter().rev() {
            ended.extend(self.regions.extract_if(.., |region| region.key == key));
        }
        self.check_ended(self.map.deinitialize(keys), &ended, keys.len() - ended.len());
    }

    fn release(&mut self, slabs: &[Span]) {
        let (mut ended, before) = (Vec::new(), self.slabs.len());
        for &slab in slabs.iter().rev() {
            self.slabs.retain(|&other| other != slab);
            let inside: Vec<_> =
                self.regions.extract_if(.., |region| region.slab == slab).collect();
            ended.extend(inside.into_iter().rev());
        }
        let bases: Vec<_> = slabs.iter().map(|slab| slab.start()).collect();
        let unknown = slabs.len() - (before - self.slabs.len());
        self.check_ended(self.map.release(&bases), &ended, unknown);
    }

    /// Every region's pages are as it asked, and every other page is as it was reserved.
    fn check_pages(&self) {
        let mut expected = BTreeMap::new();
        for slab in self.slabs.iter().filter(|_| !self.refused) {
            for offset in (0..slab.len()).step_by(self.page) {
                expected.insert(at(*slab, offset, 0).start(), (Access::READ_WRITE, 0));
            }
        }
        for region in &self.regions {
            for &(span, access) in &region.segments {
                for offset in (0..span.len()).step_by(self.page) {
                    let mark = if offset == 0 { region.mark } else { 0 };
                    expected.insert(at(span, offset, 0).start(), (access, mark));
                }
            }
        }
        for (start, (access, mark)) in expected {
            assert_eq!(self.fake.access_at(start), Some(access));
            assert_eq!(self.fake.read(Span::new(start, 4).unwrap()), [mark, mark, mark, 0]);
        }
    }
}

/// Plays `steps`, failing the platform call after `successes`. Returns whether it came to that.
fn play(page: usize, steps: &[Step], successes: usize) -> bool {
    let (fake, journal) = (Fake::with_page_size(page), Journal::default());
    let map = SlabMap::with_pages(&fake, journal.clone(), fake.clone(), 64 * page);
    let (slabs, regions) = (Vec::new(), Vec::new());
    let mut model = Model { fake, page, journal, map, slabs, regions, names: 0, refused: false };
    model.fake.fail_after(successes, INJECTED);
    for step in steps {
        match step {
            Step::Reserve { pages } => model.reserve(*pages),
            Step::Initialize { slab, parts, actions } if !model.slabs.is_empty() => {
                model.initialize(*slab.get(&model.slabs), parts, actions);
            }
            Step::Deinitialize(picks) if !model.regions.is_empty() => {
                let keys: Vec<_> = picks.iter().map(|pick| pick.get(&model.regions).key).collect();
                model.deinitialize(&keys);
            }
            Step::Release(picks) if !model.slabs.is_empty() => {
                let slabs: Vec<_> = picks.iter().map(|pick| *pick.get(&model.slabs)).collect();
                model.release(&slabs);
            }
            _ => {}
        }
        model.check_pages();
    }
    let ended: Vec<_> = model.regions.drain(..).rev().collect();
    model.check_ended(model.map.shutdown(), &ended, 0);
    // What the platform will not take back stays with it.
    if !model.fake.take_events().contains(&Event::Failed("release")) {
        model.fake.assert_nothing_held();
    }
    !model.fake.recover()
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn the_map_agrees_with_its_model_whichever_platform_call_fails(steps in steps()) {
        for page in [4 * 1024, 16 * 1024, 64 * 1024] {
            // The last round is the one in which nothing fails.
            let mut successes = 0;
            while play(page, &steps, successes) {
                successes += 1;
            }
        }
    }
}
