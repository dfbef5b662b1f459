//! Compiles LLVM IR, and links the little that it needs.

use std::fs;
use std::path::{Path, PathBuf};

use jitport::Addr;
use jitport::runtime::deopt::Architecture;
use jitport_tests::process::stdout_of;
use jitport_tests::tools::{LLC, Missing};
use jitport_tests::workshop::Workshop;
use object::read::elf::ElfFile64;
use object::{Object as _, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, elf};

pub(crate) struct Object {
    path: PathBuf,
    bytes: Vec<u8>,
    _workshop: Workshop,
}

/// An object's sections, relocated.
pub(crate) struct Linked {
    pub(crate) addr: Addr,
    pub(crate) code: Vec<u8>,
    pub(crate) stack_map: Vec<u8>,
    /// Relocated as if it too were at `addr`.
    pub(crate) eh_frame: Vec<u8>,
}

impl Object {
    pub(crate) fn compile(
        ir: &str,
        architecture: Architecture,
        flags: &[&str],
    ) -> Result<Self, Missing> {
        let workshop = Workshop::new();
        let source = workshop.write("module.ll", ir);
        let path = source.with_extension("o");
        let cpu = if architecture == Architecture::X86_64 { "x86_64" } else { "aarch64" };
        let mut llc = LLC.command()?;
        llc.arg(format!("-mtriple={cpu}-linux-gnu")).args(flags);
        stdout_of(
            llc.args(["-filetype=obj", "-relocation-model=pic", "-o"]).args([&path, &source]),
        );
        Ok(Self { bytes: fs::read(&path).unwrap(), path, _workshop: workshop })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn section(&self, name: &str) -> &[u8] {
        self.file().section_by_name(name).map_or(&[], |section| section.data().unwrap())
    }

    /// Links the code to run at `addr`, with `__llvm_deoptimize` at `deoptimize`.
    pub(crate) fn link(&self, addr: Addr, deoptimize: Addr) -> Linked {
        let [code, stack_map, eh_frame] = [".text", ".llvm_stackmaps", ".eh_frame"]
            .map(|name| self.relocated(name, addr.get(), deoptimize.get()));
        Linked { addr, code, stack_map, eh_frame }
    }

    fn relocated(&self, name: &str, addr: u64, deoptimize: u64) -> Vec<u8> {
        let (file, mut bytes) = (self.file(), self.section(name).to_vec());
        let text = file.section_by_name(".text").unwrap().index();
        let section = file.section_by_name(name);
        for (offset, relocation) in section.iter().flat_map(ObjectSection::relocations) {
            let (RelocationTarget::Symbol(symbol), RelocationFlags::Elf { r_type }) =
                (relocation.target(), relocation.flags())
            else {
                panic!("{relocation:?}");
            };
            let symbol = file.symbol_by_index(symbol).unwrap();
            let target = match symbol.name().unwrap() {
                "__llvm_deoptimize" => deoptimize,
                _ if symbol.section_index() == Some(text) => addr + symbol.address(),
                other => panic!("the code needs {other}"),
            };
            let target = target.wrapping_add_signed(relocation.addend());
            let distance = || i32::try_from(target.wrapping_sub(addr + offset) as i64).unwrap();
            let mut put = |new: &[u8]| bytes[offset as usize..][..new.len()].copy_from_slice(new);
            match r_type {
                elf::R_X86_64_64 | elf::R_AARCH64_ABS64 => put(&target.to_le_bytes()),
                elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 | elf::R_AARCH64_PREL32 => {
                    put(&distance().to_le_bytes());
                }
                elf::R_AARCH64_CALL26 => put(&branch_and_link(distance())),
                other => panic!("a relocation of type {other}"),
            }
        }
        bytes
    }

    fn file(&self) -> ElfFile64<'_> {
        ElfFile64::parse(&self.bytes[..]).unwrap()
    }
}

impl Linked {
    /// Overwrites eight bytes at `offset` with no-ops and a call, and returns the offset after it.
    pub(crate) fn put_call(&mut self, offset: u32, target: Addr) -> u32 {
        let distance = target.get().wrapping_sub(self.addr.get() + u64::from(offset)) as i64;
        let distance = i32::try_from(distance).unwrap();
        let call = if cfg!(target_arch = "aarch64") {
            [0xd503_201f_u32.to_le_bytes(), branch_and_link(distance - 4)].concat()
        } else {
            [&[0x0f, 0x1f, 0x00, 0xe8], &(distance - 8).to_le_bytes()[..]].concat()
        };
        self.code[offset as usize..][..call.len()].copy_from_slice(&call);
        offset + call.len() as u32
    }
}

fn branch_and_link(distance: i32) -> [u8; 4] {
    assert!(distance.unsigned_abs() < 1 << 27, "out of reach");
    (0x9400_0000 | (distance >> 2) as u32 & 0x03ff_ffff).to_le_bytes()
}
