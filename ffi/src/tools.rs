//! Names and unwind tables for blocks of the heap.
