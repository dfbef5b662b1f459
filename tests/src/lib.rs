//! What jitport's black-box tests and benchmarks share.
//!
//! | Module | Job |
//! |---|---|
//! | [`tools`] | finds compilers, controllers and peers |
//! | [`binaries`] | builds jitport's own programs |
//! | [`c_library`] | builds and installs the C library |
//! | [`harness`] | runs tests, and ignores those whose tool is absent |
//! | [`alone`] | runs each test in a process of its own |
//! | [`emulator`] | starts programs that were built for another CPU |
//! | [`sanitizer`] | rules out what cannot hold under a sanitizer |
//! | [`process`] | runs child processes under a watchdog |
//! | [`habits`] | closes descriptors and sends signals, as real programs do |
//! | [`policy`] | hardens a child |
//! | [`transcript`] | reads a child's output while it runs |
//! | [`perf`] | profiles a child |
//! | [`workshop`] | compiles the sources in `programs/` |
//! | [`driver`] | times an executor from LLVM's own controller class |
//! | [`c_device`] | passes a C program off as a GPU |
//! | [`report`] | measures jitport beside a peer, and prints the table |

pub mod alone;
pub mod binaries;
pub mod c_device;
pub mod c_library;
pub mod driver;
pub mod emulator;
pub mod habits;
pub mod harness;
pub mod page;
pub mod perf;
pub mod policy;
pub mod process;
pub mod report;
pub mod sanitizer;
pub mod tools;
pub mod transcript;
pub mod workshop;
