//! Where objects go in an executor: on its heap, or else in slabs.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use jitport::controller::Region;
use jitport::heap::Section;
use jitport::internal::isolation::{BlockContents, BlockRequest, IsolatedExecutor};
use jitport::{Addr, Span};

use super::image::Image;
use super::lock;
use crate::object::Object;
use crate::{JitError, link};

/// Larger data gets pages of its own, where zeros take no memory and the heap sets no limit.
const LARGEST_ON_HEAP: usize = 32 * 1024;

pub(super) struct Memory {
    /// It is dropped first, so that the regions need not be freed one by one.
    pub(super) executor: IsolatedExecutor,
    /// By the address of each object that is not on the heap.
    regions: Mutex<HashMap<Addr, Arc<Region>>>,
}

impl Memory {
    pub(super) fn new(executor: IsolatedExecutor) -> Self {
        Self { executor, regions: Mutex::default() }
    }

    pub(super) fn suits_heap(&self, object: &Object) -> bool {
        let is_small = object.len.max(object.align) <= LARGEST_ON_HEAP;
        self.executor.has_heap() && (object.section == Section::Code || is_small)
    }

    /// Loads all of `objects` or none, and returns their addresses. Each comes with the most veneers
    /// that it needs on the heap. `link` takes an index and all the addresses.
    pub(super) fn load<'a>(
        &self,
        objects: &[(&Object, usize)],
        link: impl Fn(usize, &[Addr]) -> Result<Cow<'a, [u8]>, JitError>,
    ) -> Result<Vec<Addr>, JitError> {
        let mut blocks = Vec::new();
        let loaded = self.try_load(objects, link, &mut blocks);
        loaded.inspect_err(|_| self.executor.free(blocks, Vec::new()))
    }

    fn try_load<'a>(
        &self,
        objects: &[(&Object, usize)],
        link: impl Fn(usize, &[Addr]) -> Result<Cow<'a, [u8]>, JitError>,
        blocks: &mut Vec<Addr>,
    ) -> Result<Vec<Addr>, JitError> {
        let (on_heap, in_slab): (Vec<_>, Vec<_>) =
            (0..objects.len()).partition(|&index| self.suits_heap(objects[index].0));
        let request = |&index: &usize| {
            let (Object { section, len, align, metadata, .. }, veneers) = objects[index];
            let len = link::len_with_veneers(*len, veneers);
            BlockRequest { section: *section, len, align: *align, traps: metadata.traps.len() }
        };
        self.executor.allocate(&Vec::from_iter(on_heap.iter().map(request)), blocks)?;
        let mut addrs = vec![Addr::NULL; objects.len()];
        on_heap.iter().zip(&*blocks).for_each(|(&index, &addr)| addrs[index] = addr);

        let mut region = None;
        if !in_slab.is_empty() {
            let members = Vec::from_iter(in_slab.iter().map(|&index| objects[index].0));
            let mut image = Image::reserve(&self.executor, &members)?;
            in_slab.iter().zip(&image.spans).for_each(|(&index, span)| addrs[index] = span.start());
            for (position, &index) in in_slab.iter().enumerate() {
                image.write(position, &link(index, &addrs)?);
            }
            region = Some(Arc::new(image.load()?));
        }
        self.executor.publish(on_heap.iter().map(|&index| {
            let (object, bytes) = (objects[index].0, link(index, &addrs)?.into_owned());
            let span = Span::new(addrs[index], object.len.max(bytes.len()));
            let traps = object.metadata.traps.iter().map(|trap| trap.0).collect();
            Ok::<_, JitError>(BlockContents {
                span: span.expect("it fits its block"),
                bytes,
                traps,
            })
        }))?;
        if let Some(region) = region {
            let holds = in_slab.iter().map(|&index| (addrs[index], Arc::clone(&region)));
            lock(&self.regions).extend(holds);
        }
        Ok(addrs)
    }

    pub(super) fn free(&self, addrs: &[Addr]) {
        let (mut blocks, mut regions) = (Vec::new(), Vec::new());
        for &addr in addrs {
            match lock(&self.regions).remove(&addr) {
                Some(region) => regions.push(region),
                None => blocks.push(addr),
            }
        }
        self.executor.free(blocks, regions);
    }
}
