//! The device client, compiled for both vendors' GPUs. None of this code is run.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::stdout_of;
use jitport_tests::tests;
use jitport_tests::tools::{self, CLANG, Missing, Tool};
use jitport_tests::workshop::Workshop;
use object::{Object, ObjectSection, ObjectSymbol};

use crate::rig::device_code;

pub(crate) fn tests() -> Vec<Trial> {
    let single = tests![
        the_ptx_that_ships_is_what_the_source_compiles_to,
        each_atomic_in_the_ptx_has_its_ordering_and_scope,
        each_flip_in_the_ptx_follows_a_fence,
        each_atomic_for_amdgpu_has_its_scope,
    ];
    let assembled = tests![for ["sm_70", "sm_90", "sm_120"] => the_ptx_assembles];
    let linked = tests![for ["gfx90a", "gfx1100"] => it_links_for_amdgpu];
    [single, assembled, linked].into_iter().flatten().collect()
}

pub(crate) fn ptx() -> String {
    fs::read_to_string(device_code().join("check.ptx")).unwrap()
}

pub(crate) fn for_amdgpu(workshop: &Workshop, gpu: &str, flag: &str) -> Result<PathBuf, Missing> {
    Tool::llvm("ld.lld", 22, "lld").find()?;
    let target = ["--target=amdgcn-amd-amdhsa", &format!("-mcpu={gpu}"), "-nogpulib", flag];
    let flags = [&["-std=gnu23", "-Os", "-ffreestanding"], &target[..]].concat();
    workshop.compile(device_code().join("check.c"), "hsaco", flags)
}

/// Where the descriptor of each kernel is in a code object.
pub(crate) fn descriptors(code_object: &[u8]) -> Vec<usize> {
    let file = object::File::parse(code_object).unwrap();
    let offset = |symbol: object::Symbol<'_, '_>| {
        let section = file.section_by_index(symbol.section_index().unwrap()).unwrap();
        (section.file_range().unwrap().0 + symbol.address() - section.address()) as usize
    };
    file.dynamic_symbols().filter(|it| it.name().unwrap().ends_with(".kd")).map(offset).collect()
}

/// Each instruction of an assembly file, as its words.
fn instructions(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let lines = text.lines().map(|line| line.trim_end_matches(';').split_whitespace().collect());
    lines.filter(|words: &Vec<_>| !words.is_empty())
}

fn the_ptx_that_ships_is_what_the_source_compiles_to() -> Outcome {
    let script = device_code().join("compile.sh");
    let compiled = stdout_of(Command::new("sh").arg(&script).env("CLANG", CLANG.find()?));
    assert!(compiled == ptx(), "check.ptx is stale: replace it with what {script:?} prints");
    Ok(())
}

fn the_ptx_assembles(gpu: &str) -> Outcome {
    let (workshop, mut ptxas) = (Workshop::new(), Command::new(tools::cuda("bin/ptxas")?));
    let cubin = workshop.path().join("check.cubin");
    ptxas.args(["--warning-as-error", "--gpu-name", gpu]).arg(device_code().join("check.ptx"));
    stdout_of(ptxas.arg("-o").arg(&cubin));
    assert!(fs::read(cubin).unwrap().starts_with(b"\x7fELF"));
    Ok(())
}

/// LLVM turns a scoped `fetch_add` into a bare `atom.add`, which no other check would notice.
fn each_atomic_in_the_ptx_has_its_ordering_and_scope() -> Outcome {
    let ptx = ptx();
    let is_atomic = |name: &&str| {
        let parts = ["atom", "red", "fence", "membar", "volatile", "relaxed", "acquire", "release"];
        name.split('.').any(|part| parts.contains(&part))
    };
    let found: BTreeSet<_> = instructions(&ptx).flatten().filter(is_atomic).collect();
    let expected = [
        // What the host sees: the doorbell's counter and mailbox, and the ports' two words.
        "atom.relaxed.sys.add.u64",
        "st.relaxed.sys.b64",
        "ld.relaxed.sys.b32",
        "st.relaxed.sys.b32",
        "fence.acq_rel.sys",
        // What only the device sees: the locks, and the tally.
        "atom.acquire.gpu.or.b32",
        "atom.release.gpu.and.b32",
        "atom.relaxed.gpu.add.u32",
    ];
    assert_eq!(found, expected.into());
    Ok(())
}

fn each_flip_in_the_ptx_follows_a_fence() -> Outcome {
    let ptx = ptx();
    let (mut flips, mut flipped, mut is_fenced) = (0, None, false);
    for words in instructions(&ptx) {
        match words[..] {
            ["fence.acq_rel.sys"] => is_fenced = true,
            ["xor.b32", result, _, "1"] => flipped = Some(result.trim_end_matches(',')),
            ["st.relaxed.sys.b32", _, value] if Some(value) == flipped => {
                assert!(is_fenced, "flip {flips} has no fence");
                flips += 1;
            }
            [label] if label.ends_with(':') => is_fenced = false,
            [.., "bra" | "bra.uni" | "bar.warp.sync", _] => is_fenced = false,
            _ => {}
        }
    }
    assert!(flips >= 4, "only {flips} flips were recognized");
    Ok(())
}

/// On a gfx942 an atomic at system scope has `sc1`, and a load or store both `sc0` and `sc1`.
fn each_atomic_for_amdgpu_has_its_scope() -> Outcome {
    let workshop = Workshop::new();
    let assembly = fs::read_to_string(for_amdgpu(&workshop, "gfx942", "-S")?).unwrap();
    let found: BTreeSet<_> = instructions(&assembly)
        .filter_map(|words| {
            let name = words[0].trim_start_matches("flat_").trim_start_matches("global_");
            let is_system =
                words.contains(&"sc1") && (name.starts_with("atomic") || words.contains(&"sc0"));
            let scope = if is_system { "system" } else { "device" };
            let matters =
                name.starts_with("atomic") || words.contains(&"sc1") || name == "s_sendmsg";
            matters.then(|| format!("{name} {scope}"))
        })
        .collect();
    let expected = [
        "atomic_add_x2 system",
        "store_dwordx2 system",
        "s_sendmsg device",
        "load_dword system",
        "store_dword system",
        "buffer_inv system",
        "buffer_wbl2 system",
        // The locks with their fences, and the tally.
        "atomic_or device",
        "buffer_inv device",
        "buffer_wbl2 device",
        "atomic_and device",
        "atomic_add device",
    ];
    assert_eq!(found, expected.map(String::from).into());
    Ok(())
}

fn it_links_for_amdgpu(gpu: &str) -> Outcome {
    let workshop = Workshop::new();
    let object = for_amdgpu(&workshop, gpu, "-Wl,--no-undefined")?;
    let mut nm = Tool::llvm("llvm-nm", 22, "llvm").command()?;
    let symbols = stdout_of(nm.args(["--dynamic", "--print-size", "--radix=d"]).arg(object));
    assert!(symbols.contains("2096 B __llvm_rpc_client\n"), "{symbols}");
    Ok(())
}
