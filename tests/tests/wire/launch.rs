//! The command line, and the Setup message.

use std::{collections::HashSet, env, process::Command};

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::run,
    tests,
    tools::LLVM_EXECUTOR,
};

use crate::controller::{Channel, Executor};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        bad_arguments_give_the_usage,
        descriptors_that_are_not_open_are_refused,
        output_that_cannot_be_written_is_an_error_and_no_panic,
        the_manual_has_every_option,
        setup_describes_this_machine,
        setup_has_each_name_once_and_no_null_address,
        setup_has_every_name_that_llvms_has,
    ];
    tests.extend(tests![for Channel::ALL =>
        by_filedescs,
        by_two_bare_numbers,
        jitport_itself_by_filedescs,
    ]);
    tests
}

fn by_filedescs(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}

fn by_two_bare_numbers(channel: Channel) -> Outcome {
    let mut executor = Executor::launch(Command::new(binaries::executor()), channel, |numbers| {
        numbers.map(|number| number.to_string()).into()
    });
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}

fn jitport_itself_by_filedescs(channel: Channel) -> Outcome {
    let mut executor = Executor::start_from(Command::new(binaries::jitport()), channel);
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}

fn bad_arguments_give_the_usage() -> Outcome {
    let command_lines: [&[&str]; 9] = [
        &[],
        &["--frobnicate"],
        &["filedescs="],
        &["filedescs=0"],
        &["filedescs=in,out"],
        &["filedescs=-1,-1"],
        &["filedescs=0,99999999999"],
        &["0"],
        &["0", "out"],
    ];
    for arguments in command_lines {
        let finished = run(Command::new(binaries::executor()).args(arguments));
        finished.assert_status(1).assert_complained_of("filedescs=").assert_stdout("");
        assert!(finished.stderr.to_lowercase().contains("usage"), "no usage from {finished}");
    }
    Ok(())
}

fn output_that_cannot_be_written_is_an_error_and_no_panic() -> Outcome {
    for argument in ["--help", "-V", "listen=127.0.0.1:0"] {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"exec "$0" "$1" >/dev/full"#]).arg(binaries::executor()).arg(argument);
        run(&mut shell).assert_status(1).assert_complained_of("No space left");
    }
    Ok(())
}

fn the_manual_has_every_option() -> Outcome {
    let flags = |text: &str, prefix: &str| -> Vec<String> {
        let rows = text.lines().filter_map(|line| line.strip_prefix(prefix));
        rows.filter_map(|row| row.split([' ', '`']).next().map(String::from)).collect()
    };
    let usage = run(Command::new(binaries::executor()).arg("--help"));
    let in_usage = flags(&usage.stdout, "  --");
    assert!(!in_usage.is_empty(), "no options from {usage}");
    assert_eq!(flags(include_str!("../../../docs/executor.md"), "| `--"), in_usage);
    Ok(())
}

fn descriptors_that_are_not_open_are_refused() -> Outcome {
    run(Command::new(binaries::executor()).arg("filedescs=900,901"))
        .assert_status(1)
        .assert_complained();
    Ok(())
}

fn setup_describes_this_machine() -> Outcome {
    let executor = Executor::start(Channel::Pipes);
    assert_eq!(executor.setup.page_size, rustix::param::page_size() as u64);
    let triple = &executor.setup.triple;
    assert!(triple.starts_with(env::consts::ARCH) && triple.ends_with("-linux-gnu"), "{triple}");
    Ok(())
}

/// A controller cannot decode a Setup that repeats a name.
fn setup_has_each_name_once_and_no_null_address() -> Outcome {
    let executor = Executor::start(Channel::Pipes);
    let mut seen = HashSet::new();
    for (name, address) in &executor.setup.symbols {
        assert!(seen.insert(name), "{name} is there twice");
        assert_ne!(*address, 0, "{name}");
    }
    assert!(!seen.is_empty());
    Ok(())
}

fn setup_has_every_name_that_llvms_has() -> Outcome {
    let names = |executor: Executor| -> HashSet<_> {
        executor.setup.symbols.into_iter().map(|(name, _)| name).collect()
    };
    let llvms = names(Executor::start_from(LLVM_EXECUTOR.command()?, Channel::Pipes));
    let ours = names(Executor::start(Channel::Pipes));
    assert_eq!(llvms.len(), 34);
    let lacking: Vec<_> = llvms.difference(&ours).collect();
    assert!(lacking.is_empty(), "Setup lacks {lacking:#?}");
    Ok(())
}
