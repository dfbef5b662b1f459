//! Each linked sequence is followed as the CPU would follow it, from distances around every limit.

use super::*;

const BASE: u64 = 0x7f00_0000_0fc0;

fn distances() -> impl Iterator<Item = i64> {
    let limits = [0, 1 << 27, 1 << 31, 1 << 32, 1 << 40];
    let around = [-8192, -4096, -16, -8, -4, 0, 4, 8, 16, 64, 4096, 8192];
    limits
        .into_iter()
        .flat_map(move |limit| around.map(|by| limit + by))
        .flat_map(|far| [far, -far])
}

/// Links `code` for each distance, and expects `follow` to end up at the target.
fn assert_leads_there(
    code: &[u8],
    fixups: &[(u32, Reloc, i64)],
    follow: fn(&[u8]) -> u64,
    by: i64,
) {
    let fixups: Vec<_> =
        fixups.iter().map(|&(offset, kind, addend)| Fixup { offset, kind, addend }).collect();
    for distance in distances().filter(|distance| !(0..64).contains(distance)) {
        let target = BASE.strict_add_signed(distance);
        let linked = link("f", code, Addr::new(BASE), &fixups, [Addr::new(target); 2]).unwrap();
        assert_eq!(follow(&linked), target.strict_add_signed(by), "{fixups:?} over {distance:#x}");

        let bound = distance.unsigned_abs() + code.len() as u64 + 1;
        let veneers = fixups.iter().filter(|fixup| fixup.may_need_veneer(bound)).count();
        assert!(linked.len() <= len_with_veneers(code.len(), veneers), "over {distance:#x}");
    }
}

fn at(linker: &[u8], addr: u64) -> Option<&[u8]> {
    linker.get(usize::try_from(addr.checked_sub(BASE)?).ok()?..).filter(|rest| !rest.is_empty())
}

fn load(linker: &[u8], addr: u64) -> u64 {
    assert_eq!(addr % 8, 0);
    u64::from_le_bytes(*at(linker, addr).unwrap().first_chunk().unwrap())
}

/// Where the first instruction jumps to in the end, or the address that it produces.
fn follow_x86(linker: &[u8]) -> u64 {
    let mut pc = BASE;
    while let Some(code) = at(linker, pc) {
        let relative = |opcode_len: usize| {
            let field = i32::from_le_bytes(*code[opcode_len..].first_chunk().unwrap());
            (pc + opcode_len as u64 + 4).strict_add_signed(field.into())
        };
        pc = match code {
            [0xe8 | 0xe9, ..] => relative(1),
            [0x0f, 0x84, ..] => relative(2),
            [0xff, 0x25, ..] => load(linker, relative(2)),
            [0x4c, 0x8d, 0x3d, ..] => return relative(3),
            [0x4c, 0x8b, 0x3d, ..] => return load(linker, relative(3)),
            _ => panic!("unknown code {code:x?}"),
        };
    }
    pc
}

fn follow_aarch64(linker: &[u8]) -> u64 {
    let (mut pc, mut register) = (BASE, 0);
    while let Some(code) = at(linker, pc) {
        let word = u32::from_le_bytes(*code.first_chunk().unwrap());
        let signed =
            |low: u32, width: u32| i64::from((word << (32 - low - width)) as i32 >> (32 - width));
        let offset = u64::from(word >> 10 & 0xfff);
        match word {
            _ if word >> 26 & 0x1f == 0b00101 => {
                pc = pc.strict_add_signed(signed(0, 26) * 4);
                continue;
            }
            0xd61f_0200 => return register,
            _ if word & 0xff00_001f == 0x5800_0010 => {
                register = load(linker, pc.strict_add_signed(signed(5, 19) * 4));
            }
            _ if word & 0x9f00_001f == 0x9000_0003 => {
                let pages = signed(5, 19) * 4 + i64::from(word >> 29 & 3);
                register = (pc & !0xfff).strict_add_signed(pages * 4096);
            }
            _ if word & 0xffc0_03ff == 0x9100_0063 => return register + offset,
            _ if word & 0xffc0_03ff == 0xf940_0063 => return load(linker, register + offset * 8),
            _ => panic!("unknown code {word:#x}"),
        }
        pc += 4;
    }
    pc
}

#[test]
fn x86_branches_reach_any_distance() {
    for kind in [Reloc::X86CallPCRel4, Reloc::X86CallPLTRel4] {
        for opcode in [&[0xe8][..], &[0xe9], &[0x0f, 0x84]] {
            let code = [opcode, &[0; 4]].concat();
            assert_leads_there(&code, &[(opcode.len() as u32, kind, -4)], follow_x86, 0);
        }
    }
}

#[test]
fn x86_addresses_are_the_target_itself_at_any_distance() {
    let (lea, mov) = ([0x4c, 0x8d, 0x3d, 0, 0, 0, 0], [0x4c, 0x8b, 0x3d, 0, 0, 0, 0]);
    for kind in [Reloc::X86PCRel4, Reloc::X86CallPCRel4] {
        assert_leads_there(&lea, &[(3, kind, -4)], follow_x86, 0);
        assert_leads_there(&lea, &[(3, kind, 99 - 4)], follow_x86, 99);
    }
    assert_leads_there(&mov, &[(3, Reloc::X86GOTPCRel4, -4)], follow_x86, 0);
}

#[test]
fn aarch64_branches_reach_any_distance() {
    for instruction in [0x9400_0000u32, 0x1400_0000] {
        let fixups = [(0, Reloc::Arm64Call, 0)];
        assert_leads_there(&instruction.to_le_bytes(), &fixups, follow_aarch64, 0);
    }
}

#[test]
fn aarch64_addresses_are_the_target_itself_at_any_distance() {
    let pair = |second: u32| [0x9000_0003, second].map(u32::to_le_bytes).concat();
    for by in [0, 99] {
        let fixups = [(0, Reloc::Aarch64AdrPrelPgHi21, by), (4, Reloc::Aarch64AddAbsLo12Nc, by)];
        assert_leads_there(&pair(0x9100_0063), &fixups, follow_aarch64, by);
    }
    let fixups = [(0, Reloc::Aarch64AdrGotPage21, 0), (4, Reloc::Aarch64Ld64GotLo12Nc, 0)];
    assert_leads_there(&pair(0xf940_0063), &fixups, follow_aarch64, 0);
}

#[test]
fn calls_to_one_target_share_a_veneer() {
    let fixups = [1, 6].map(|offset| Fixup { offset, kind: Reloc::X86CallPCRel4, addend: -4 });
    let code = [[0xe8, 0, 0, 0, 0]; 2].concat();
    let linked = link("f", &code, Addr::new(BASE), &fixups, [Addr::new(4096); 2]).unwrap();
    assert_eq!(linked.len(), len_with_veneers(code.len(), 1));
}

#[test]
fn what_no_veneer_can_help_is_an_error_and_never_truncated() {
    let apply = |kind, target| {
        let fixup = Fixup { offset: 4, kind, addend: 0 };
        link("f", &[0; 8], Addr::new(BASE), &[fixup], [Addr::new(target)]).map(Cow::into_owned)
    };
    assert_eq!(apply(Reloc::Abs4, 0xffff_fffe).unwrap(), [0, 0, 0, 0, 0xfe, 0xff, 0xff, 0xff]);
    for kind in [Reloc::Abs4, Reloc::X86PCRel4, Reloc::X86CallPCRel4, Reloc::Aarch64AddAbsLo12Nc] {
        let error = apply(kind, 1 << 32).unwrap_err();
        assert!(matches!(error, JitError::Relocation { reason: OUT_OF_REACH, .. }), "{error}");
    }
    assert!(apply(Reloc::Arm64Call, BASE + 4098).is_err());
}
