//! `jitport check-gpu` over the mock driver, and what `jitport doctor` says of GPUs.

use std::fs;
use std::path::Path;
use std::process::Command;

use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{Finished, run, stdout_of};
use jitport_tests::sanitizer::clear_environment;
use jitport_tests::tools::{self, Missing};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, tests};

use crate::rig::{CUDA, HSA, install_cuda_mock, install_hsa_mock};
use crate::rocr::install_stand_in;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        the_check_passes_from_one_copied_file,
        the_check_fails_when_warps_are_lost,
        the_check_says_why_it_cannot_go_on,
        the_check_reports_each_failing_call_and_leaks_nothing,
        the_doctor_lists_both_vendors_gpus,
        the_doctor_sees_through_the_real_runtime,
        a_machine_without_drivers_is_told_so,
        the_hsa_runtime_is_also_sought_under_rocm_path,
    ]
}

/// `jitport`, with no environment but the libraries in `workshop`.
fn jitport(workshop: &Workshop, args: &[&str]) -> Command {
    let mut command = Command::new(binaries::jitport());
    clear_environment(&mut command).args(args).env("LD_LIBRARY_PATH", workshop.path());
    command
}

fn check(variable: (&str, &str), args: &[&str]) -> Result<Finished, Missing> {
    let workshop = Workshop::new();
    install_cuda_mock(&workshop)?;
    let mut command = jitport(&workshop, &["check-gpu", "--round-trips=3"]);
    Ok(run(command.args(args).envs([variable])))
}

fn gpu_rows(doctor: &mut Command) -> Vec<String> {
    let report = stdout_of(doctor.arg("doctor"));
    let rows = report.lines().skip_while(|&line| line != "GPUs").skip(1);
    let rows = rows.take_while(|line| line.starts_with(' '));
    rows.map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

fn the_check_passes_from_one_copied_file() -> Outcome {
    let (driver, machine) = (Workshop::new(), Workshop::new());
    install_cuda_mock(&driver)?;
    // By another process, since a file that a fork of ours holds open for writing cannot be run.
    stdout_of(Command::new("cp").arg(binaries::jitport()).arg(machine.path()));
    let mut command = Command::new(machine.path().join("jitport"));
    clear_environment(&mut command)
        .current_dir(machine.path())
        .env("LD_LIBRARY_PATH", driver.path());
    let finished = run(command.args(["check-gpu", "--warps=2050", "--round-trips=200"]));

    let lines: Vec<_> = finished.assert_status(0).assert_quiet().stdout.lines().collect();
    let expected = [
        "GPU 0: Mock GPU, sm_90, 64 resident warps, with CUDA 12.4",
        "  words incremented            98395  ok",
        "  byte strings echoed          32805  ok",
        "  printf results                4100  ok",
        "  lines printed                 4100  ok",
        "  wrong or repeated lines          0  ok",
        "  slabs from malloc                3  ok",
        "  last one-way messages         2050  ok",
        "  unknown opcodes                  0  ok",
        "  round trips                    200  ok",
    ];
    assert_eq!(lines[..10], expected);
    assert!(lines[11].starts_with("A round trip from one lane takes "), "{finished}");
    Ok(())
}

fn the_check_fails_when_warps_are_lost() -> Outcome {
    let finished = check(("MOCK_QUIRK", "lose a block"), &["--warps=12"])?;
    finished.assert_status(1).assert_complained_of("the check has failed");
    assert!(
        finished.stdout.contains("lines printed                   16  WRONG, not 24"),
        "{finished}"
    );
    assert_eq!(finished.stdout.matches("WRONG").count(), 5, "{finished}");
    Ok(())
}

fn the_check_says_why_it_cannot_go_on() -> Outcome {
    for (quirk, arg, complaint) in [
        ("no GPU", "--gpu=0", "cuInit failed: no NVIDIA GPU is visible (error 100)"),
        ("", "--gpu=1", "needs sm_70"),
        ("", "--gpu=2", "there is no GPU 2; the driver has 2"),
        ("", "--warps=0", "0 is not in 1..=1000000"),
        ("crash", "--gpu=0", "check_calls failed: CUDA_ERROR_ILLEGAL_ADDRESS (error 700)"),
        ("hang", "--timeout=1s", "check_calls is still running after 1s"),
    ] {
        check(("MOCK_QUIRK", quirk), &[arg])?.assert_failure().assert_complained_of(complaint);
    }
    Ok(())
}

fn the_check_reports_each_failing_call_and_leaks_nothing() -> Outcome {
    let mut complaints = String::new();
    for nth in 1.. {
        let finished = check(("MOCK_FAIL_CALL", &nth.to_string()), &["--warps=1"])?;
        finished.assert_complained_of(", holding 0\n");
        if finished.stderr.contains("failed nothing") {
            finished.assert_status(0);
            break;
        }
        // Only a failure while cleaning up may pass in silence.
        let cleaners = ["Push", "Pop", "Free", "Unload", "Release"];
        let may_pass = cleaners.iter().any(|cleaner| finished.stderr.contains(cleaner));
        if !(may_pass && finished.status.success()) {
            complaints += &finished.assert_status(1).stderr;
        }
    }
    for call in
        ["cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel", "cuMemAlloc", "cuMemcpyDtoH"]
    {
        assert!(complaints.contains(&format!("{call} failed")), "{call} is not in {complaints}");
    }
    Ok(())
}

fn the_doctor_lists_both_vendors_gpus() -> Outcome {
    let workshop = Workshop::new();
    install_hsa_mock(&workshop)?;
    install_cuda_mock(&workshop)?;
    let expected = [
        "HSA works",
        "AMD GPU 0 gfx90a, 24 resident waves of 64 lanes",
        "AMD GPU 1 gfx1100, 4160 resident waves of 32 lanes",
        "CUDA works, up to version 12.4",
        "NVIDIA GPU 0 Mock GPU, sm_90, 64 resident warps",
        "NVIDIA GPU 1 Older\\nmock GPU, sm_61, 32 resident warps",
    ];
    assert_eq!(gpu_rows(&mut jitport(&workshop, &[])), expected);
    Ok(())
}

fn the_doctor_sees_through_the_real_runtime() -> Outcome {
    let workshop = Workshop::new();
    install_stand_in(&workshop)?;
    install_cuda_mock(&workshop)?;
    assert_eq!(gpu_rows(&mut jitport(&workshop, &[]))[0], "HSA works, and has no GPU");
    let rows = gpu_rows(jitport(&workshop, &[]).env("STAND_IN_GPU", "1"));
    assert_eq!(rows[..2], ["HSA works", "AMD GPU 0 gfx801, 80 resident waves of 64 lanes"]);
    Ok(())
}

fn a_machine_without_drivers_is_told_so() -> Outcome {
    tools::rocr()?;
    let libraries = stdout_of(Command::new("/sbin/ldconfig").arg("--print-cache"));
    if Path::new("/dev/kfd").exists() || libraries.contains(CUDA) {
        return Err(Missing::from_host("this machine has a GPU's driver"));
    }
    let no_amd = "HSA hsa_init failed: AMD's kernel driver is absent, or this user may not open \
                  /dev/kfd (error 4104)";
    let no_nvidia = "cannot load NVIDIA's driver: libcuda.so.1: cannot open shared object file: \
                     No such file or directory";
    let empty = Workshop::new();
    assert_eq!(gpu_rows(&mut jitport(&empty, &[])), [no_amd, &format!("CUDA {no_nvidia}")]);
    run(&mut jitport(&empty, &["check-gpu"])).assert_status(1).assert_complained_of(no_nvidia);
    Ok(())
}

fn the_hsa_runtime_is_also_sought_under_rocm_path() -> Outcome {
    let (rocm, system) = (Workshop::new(), Workshop::new());
    rocm.write(&format!("lib/{HSA}"), fs::read(install_hsa_mock(&rocm)?).unwrap());
    // The loader gives up at this, and so does not find the real one.
    system.write(HSA, "");
    install_cuda_mock(&system)?;
    let first_row = |root| gpu_rows(jitport(&system, &[]).env("ROCM_PATH", root)).remove(0);
    assert!(first_row(system.path()).starts_with("HSA cannot load AMD's HSA runtime"));
    assert_eq!(first_row(rocm.path()), "HSA works");
    Ok(())
}
