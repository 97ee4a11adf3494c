//! A list that grows a page at a time, for a shard's slots. A `Vec` would leave capacity unused,
//! and its outgrown copies stay resident until the allocator returns them.

use std::ops::{Index, IndexMut};

const PAGE_BYTES: usize = 16 * 1024;

pub(super) struct Pages<T> {
    /// All are full but the last.
    pages: Vec<Vec<T>>,
    len: u32,
}

impl<T> Pages<T> {
    const PER_PAGE: usize = PAGE_BYTES / size_of::<T>();

    pub(super) fn new() -> Self {
        Self {
            pages: Vec::new(),
            len: 0,
        }
    }

    pub(super) fn len(&self) -> u32 {
        self.len
    }

    /// Gives the item's index.
    pub(super) fn push(&mut self, item: T) -> u32 {
        let index = self.len;
        let page = index as usize / Self::PER_PAGE;
        if page == self.pages.len() {
            self.pages.push(Vec::with_capacity(Self::PER_PAGE));
        }
        self.pages[page].push(item);
        self.len += 1;
        index
    }
}

impl<T> Index<u32> for Pages<T> {
    type Output = T;

    fn index(&self, index: u32) -> &T {
        &self.pages[index as usize / Self::PER_PAGE][index as usize % Self::PER_PAGE]
    }
}

impl<T> IndexMut<u32> for Pages<T> {
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.pages[index as usize / Self::PER_PAGE][index as usize % Self::PER_PAGE]
    }
}
