//! A growable array.

#![allow(unsafe_code, reason = "owns raw memory")]

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

use crate::platform::{Platform, PlatformError, Span, records};

/// `Vec`, on the core's allocator.
pub struct List<T, P: Platform> {
    items: NonNull<T>,
    len: usize,
    capacity: usize,
    platform: P,
    owns: PhantomData<T>,
}

// SAFETY: the list is the only owner of its items.
unsafe impl<T: Send, P: Platform> Send for List<T, P> {}
// SAFETY: a shared list gives only shared access to its items.
unsafe impl<T: Sync, P: Platform> Sync for List<T, P> {}

impl<T, P: Platform> List<T, P> {
    pub(crate) fn new(platform: &P) -> Self {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= records::MAX_ALIGN) };
        let platform = platform.clone();
        Self { items: NonNull::dangling(), len: 0, capacity: 0, platform, owns: PhantomData }
    }

    /// A list of what `item` makes of each index below `len`.
    pub(crate) fn from_fn(
        platform: &P,
        len: usize,
        item: impl FnMut(usize) -> T,
    ) -> Result<Self, PlatformError> {
        let mut list = Self::new(platform);
        list.reserve(len)?;
        (0..len).map(item).try_for_each(|item| list.push(item))?;
        Ok(list)
    }

    /// A list of `items`, or the first error among them.
    pub fn try_collect<E: From<PlatformError>>(
        platform: &P,
        mut items: impl ExactSizeIterator<Item = Result<T, E>>,
    ) -> Result<Self, E> {
        let mut list = Self::new(platform);
        list.reserve(items.len())?;
        items.try_for_each(|item| Ok(list.push(item?)?)).map(|()| list)
    }

    pub(crate) fn platform(&self) -> &P {
        &self.platform
    }

    /// Makes room, so that the next `additional` pushes cannot fail.
    pub(crate) fn reserve(&mut self, additional: usize) -> Result<(), PlatformError> {
        if additional <= self.capacity - self.len {
            return Ok(());
        }
        let (block, capacity) = (self.items.cast(), &mut self.capacity);
        // SAFETY: the block is the list's, and was allocated for `capacity` items.
        let block =
            unsafe { grow(&self.platform, block, size_of::<T>(), self.len, capacity, additional) };
        self.items = block?.cast();
        Ok(())
    }

    pub(crate) fn push(&mut self, item: T) -> Result<(), PlatformError> {
        self.reserve(1)?;
        // SAFETY: there is room for one more.
        unsafe { self.items.add(self.len).write(item) };
        self.len += 1;
        Ok(())
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: that item was live, and is no longer counted.
        Some(unsafe { self.items.add(self.len).read() })
    }

    /// Keeps the items for which `keep` is true. It may reorder them.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        for index in (0..self.len).rev() {
            if !keep(&self[index]) {
                let last = self.len - 1;
                self.swap(index, last);
                self.truncate(last);
            }
        }
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        if let Some(rest) = self.get_mut(len..).map(ptr::from_mut) {
            self.len = len;
            // SAFETY: those items were live, and are no longer counted.
            unsafe { rest.drop_in_place() };
        }
    }
}

/// Moves `len` items from `block` to one with room for `additional` more, and updates `capacity`.
/// The item's type is left out, so that all lists share this code.
///
/// # Safety
///
/// Unless `capacity` is zero, `block` was allocated for that many items. It is not used again after
/// a success.
unsafe fn grow(
    platform: &impl Platform,
    block: NonNull<u8>,
    item_len: usize,
    len: usize,
    capacity: &mut usize,
    additional: usize,
) -> Result<NonNull<u8>, PlatformError> {
    let needed = len.checked_add(additional).ok_or(PlatformError::TOO_LARGE)?;
    let larger = needed.max(*capacity * 2);
    let bytes = larger.checked_mul(item_len).ok_or(PlatformError::TOO_LARGE)?;
    let items = records::allocate(platform, bytes)?;
    if *capacity > 0 {
        // SAFETY: the new block has room for the items, which move there before the old is freed.
        unsafe {
            items.copy_from_nonoverlapping(block, len * item_len);
            records::free(platform, block, *capacity * item_len);
        }
    }
    *capacity = larger;
    Ok(items)
}

impl<T: Copy, P: Platform> List<T, P> {
    pub(crate) fn extend_from_slice(&mut self, more: &[T]) -> Result<(), PlatformError> {
        self.reserve(more.len())?;
        // SAFETY: there is room for `more`, which cannot lie in a list borrowed exclusively.
        unsafe {
            self.items.add(self.len).as_ptr().copy_from_nonoverlapping(more.as_ptr(), more.len());
        }
        self.len += more.len();
        Ok(())
    }
}

impl<P: Platform> List<u8, P> {
    /// Makes room for `additional` bytes that are about to be appended.
    pub(crate) fn reserve_to_fill(&mut self, additional: usize) -> Result<(), PlatformError> {
        self.reserve(additional)?;
        if let Some(room) = Span::new(Span::of(self).end(), additional) {
            // SAFETY: the room is the list's, and committed.
            unsafe { self.platform.will_fill(room) };
        }
        Ok(())
    }

    /// `len` zero bytes that are about to be overwritten. A large block gets its pages only then.
    pub(crate) fn to_fill(platform: &P, len: usize) -> Result<Self, PlatformError> {
        let mut list = Self::new(platform);
        if len > 0 {
            list.items = records::allocate_zeroed(platform, len)?;
            (list.len, list.capacity) = (len, len);
            // SAFETY: the block is the list's, and committed.
            unsafe { platform.will_fill(Span::of(&list)) };
        }
        Ok(list)
    }
}

impl<T, P: Platform> Deref for List<T, P> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items are live.
        unsafe { NonNull::slice_from_raw_parts(self.items, self.len).as_ref() }
    }
}

impl<T, P: Platform> DerefMut for List<T, P> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` items are live, and the list is borrowed exclusively.
        unsafe { NonNull::slice_from_raw_parts(self.items, self.len).as_mut() }
    }
}

impl<T, P: Platform> Drop for List<T, P> {
    fn drop(&mut self) {
        self.truncate(0);
        if self.capacity > 0 {
            let len = self.capacity * size_of::<T>();
            // SAFETY: the block was allocated with this length, and its items are gone.
            unsafe { records::free(&self.platform, self.items.cast(), len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn a_list_that_cannot_grow_keeps_its_items_and_drops_each_once() {
        let platform = Fake::with_page_size(4096);
        let counted = Rc::new(());
        let mut list = List::new(&platform);
        for index in 0..16_384usize {
            list.push((index, Rc::clone(&counted))).unwrap();
        }

        platform.refuse_everything(1);
        assert_eq!(list.push((0, Rc::clone(&counted))).unwrap_err().code(), 1);
        assert!(list.iter().map(|item| item.0).eq(0..16_384));
        platform.recover();

        list.truncate(10);
        assert_eq!(list.pop().map(|item| item.0), Some(9));
        assert_eq!(Rc::strong_count(&counted), 10);
        drop(list);
        assert_eq!(Rc::strong_count(&counted), 1);
        platform.assert_nothing_held();
    }
}
