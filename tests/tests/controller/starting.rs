//! Spawning and connecting, and their failures.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use jitport::controller::{Controller, ControllerError, Launcher, Options};
use jitport::executor::Executor;
use jitport::{Cause, Descriptors};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, sanitizer, tests};

use crate::{Pair, Wrappers, from_libc, is_running};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        our_executor_gets_a_ring_unless_pipes_are_asked_for,
        a_process_gets_the_same_whether_or_not_its_command_is_configured,
        a_program_that_is_no_executor_is_an_error_and_is_ended,
        limits_are_refused_by_an_executor_that_cannot_keep_them,
        a_listening_executor_reports_its_crash_over_tcp,
        an_embedded_executor_offers_its_own_functions,
        only_the_parent_answers_for_a_callback_that_forks,
    ]
}

fn our_executor_gets_a_ring_unless_pipes_are_asked_for() -> Outcome {
    for (pair, has_ring) in [(Pair::Ring, true), (Pair::ThisProgram, true), (Pair::Pipes, false)] {
        let executor = pair.spawn()?;
        let maps =
            fs::read_to_string(format!("/proc/{}/maps", executor.process_id().unwrap())).unwrap();
        assert_eq!(maps.contains("memfd:"), has_ring, "{pair}");
    }
    Ok(())
}

fn a_process_gets_the_same_whether_or_not_its_command_is_configured() -> Outcome {
    let workshop = Workshop::new();
    // It records its arguments, variables, input, signals and descriptors, and exits.
    let text = r#"#!/bin/sh
echo "$2 $3 $ADDED $HOME $(cat)"
echo error >&2
grep SigBlk /proc/self/status
echo $((0x$(awk '/SigIgn/ { print $2 }' /proc/self/status) >> 12 & 1))
ls /proc/self/fd | wc -l
"#;
    let script = workshop.path().join("recorder");
    // A file that this process has written may still be open in another test's child.
    Command::new("install").arg(workshop.write("text", text)).arg(&script).status().unwrap();
    let input = workshop.write("input", "typed");
    let [plain, configured] = [|it| it, |it: Launcher| it.configure(|_| {})].map(|choose| {
        let [output, errors] = ["output", "errors"].map(|name| workshop.path().join(name));
        let launcher = Launcher::new("recorder")
            .env("PATH", format!("{}:/usr/bin:/bin", workshop.path().display()))
            .over_pipes()
            .arg("one word")
            .arg("two")
            .env("ADDED", "a=b")
            .env("HOME", "/replaced")
            .stdin(fs::File::open(&input).unwrap())
            .stdout(fs::File::create(&output).unwrap())
            .stderr(fs::File::create(&errors).unwrap());
        assert!(matches!(choose(launcher).spawn(), Err(ControllerError::Died(_))));
        assert_eq!(fs::read_to_string(errors).unwrap(), "error\n");
        fs::read_to_string(output).unwrap()
    });
    assert!(plain.starts_with("one word two a=b /replaced typed\nSigBlk"), "{plain}");
    assert_eq!(plain, configured);

    let error = Launcher::new("true").arg("a\0b").spawn().unwrap_err().to_string();
    assert!(error.starts_with("cannot start true: ") && error.contains("nul byte"), "{error}");
    Ok(())
}

fn a_program_that_is_no_executor_is_an_error_and_is_ended() -> Outcome {
    let error = Launcher::new("/no/such/executor").spawn().unwrap_err();
    assert!(error.to_string().starts_with("cannot start /no/such/executor: "), "{error}");

    let workshop = Workshop::new();
    let (script, pid_file) = (workshop.path().join("silent"), workshop.path().join("pid"));
    // A file that this process has written may still be open in another test's child.
    let text = "#!/bin/sh\necho $$ > pid\nexec sleep 1000\n";
    Command::new("cp").arg(workshop.write("text", text)).arg(&script).status().unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();

    for choose in [|launcher| launcher, Launcher::over_pipes] {
        let Err(ControllerError::Died(death)) = choose(Launcher::new("false")).spawn() else {
            panic!()
        };
        assert_eq!(death.status.unwrap().code(), Some(1));
        let why = "false ended before it introduced itself as an executor (exit status: 1)";
        assert_eq!(death.to_string(), why);

        let folder = workshop.path().to_owned();
        let silent =
            Launcher::new(&script).configure(move |command| _ = command.current_dir(&folder));
        let silent = silent.options(Options::new().start_timeout(Duration::from_millis(500)));
        assert!(matches!(choose(silent).spawn(), Err(ControllerError::Silent(_))));
        let pid = fs::read_to_string(&pid_file).ok().and_then(|pid| pid.trim().parse().ok());
        assert!(!pid.is_some_and(is_running));
    }
    Ok(())
}

fn limits_are_refused_by_an_executor_that_cannot_keep_them() -> Outcome {
    let launcher = Pair::LlvmOverPipes.launcher()?.options(Options::new().max_memory(1 << 30));
    assert!(matches!(launcher.spawn(), Err(ControllerError::Unsupported("limits"))));
    Ok(())
}

fn a_listening_executor_reports_its_crash_over_tcp() -> Outcome {
    let mut command = Command::new(binaries::executor());
    let mut listener = command.arg("listen=127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(listener.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let socket = TcpStream::connect(line.rsplit(' ').next().unwrap()).unwrap();
    let executor =
        Controller::connect(Descriptors::socket(socket).unwrap(), Options::new()).unwrap();

    let outcome = executor.run(from_libc(&executor, "abort"));
    assert!(!listener.wait().unwrap().success());
    let Err(ControllerError::Died(death)) = outcome else { panic!("{outcome:?}") };
    let Cause::Signal { number, address, .. } = death.report.unwrap().cause else { panic!() };
    assert_eq!((death.status, number, address), (None, libc::SIGABRT, None));
    Ok(())
}

#[allow(unsafe_code, reason = "serving a controller trusts it")]
fn an_embedded_executor_offers_its_own_functions() -> Outcome {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut embedded = Executor::new().unwrap();
    embedded.services().add_function("double", |call| call.reply(call.args::<u64>()? * 2)).unwrap();
    embedded.services().add_value("flavour", b"plain").unwrap();
    // SAFETY: the controller is the code below.
    let serving =
        std::thread::spawn(|| unsafe { embedded.serve(Descriptors::socket(theirs).unwrap()) });

    let executor = Controller::connect(Descriptors::socket(ours).unwrap(), Options::new()).unwrap();
    assert_eq!(
        (executor.triple(), executor.value("flavour")),
        (&*Executor::triple(), Some(&b"plain"[..]))
    );
    assert_eq!(executor.call::<u64>(executor.symbol("double").unwrap(), 21u64).unwrap(), 42);
    drop(executor);
    assert_eq!(serving.join().unwrap().unwrap().to_string(), "the connection was hung up");
    Ok(())
}

#[allow(unsafe_code, reason = "forks")]
fn only_the_parent_answers_for_a_callback_that_forks() -> Outcome {
    sanitizer::rule_out_address("a forked child to leak what other threads own")?;
    let executor = Pair::Pipes.spawn()?;
    let relay = Wrappers::open(&executor)?.get("relay");
    // SAFETY: the child only returns. The parent waits for it, and the status has room.
    let forks = executor.callback(|_, (): ()| unsafe {
        match libc::fork() {
            0 => -1,
            mut status => {
                libc::waitpid(status, &raw mut status, 0);
                status
            }
        }
    });
    let route = (executor.dispatch().unwrap(), forks.tag());
    assert_eq!(executor.call::<i32>(relay, route).unwrap(), 0);
    Ok(())
}
