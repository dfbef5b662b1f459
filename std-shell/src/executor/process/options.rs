//! The executor's command line and environment.
//!
//! LLVM's tools pass no options on, so each option is both a flag and an environment variable.
//! The flag wins.

use std::ffi::OsString;
use std::fmt::Write;
use std::time::Duration;

use jitport_core::connection::Limits;

use super::channel::Channel;
use super::monitor::MonitorOptions;
use super::shown;
use super::tcp::PeerPolicy;

const VERSION: &str = concat!("jitport-executor ", env!("CARGO_PKG_VERSION"));

#[derive(Debug, PartialEq)]
pub(super) enum Request {
    Serve(Options),
    Print(String),
}

#[derive(Debug, PartialEq)]
pub(super) struct Options {
    pub(super) channel: Channel,
    pub(super) settings: Settings,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Settings {
    pub(super) policy: PeerPolicy,
    pub(super) limits: Limits,
    pub(super) watch: MonitorOptions,
    pub(super) recover: bool,
    pub(super) log: bool,
}

struct Flag {
    name: &'static str,
    /// What the usage calls its value. A flag without one is a switch.
    value: Option<&'static str>,
    help: &'static str,
    set: fn(&mut Settings, &str) -> Result<(), String>,
}

const FLAGS: &[Flag] = &[
    Flag {
        name: "call-timeout",
        value: Some("TIME"),
        help: "end the process when a call runs longer, as in 1s or 250ms",
        set: |to, text| time(text).map(|limit| to.watch.call_timeout = Some(limit)),
    },
    Flag {
        name: "max-memory",
        value: Some("SIZE"),
        help: "end the process when more is resident, as in 512MiB",
        set: |to, text| size(text).map(|limit| to.watch.max_memory = Some(limit as u64)),
    },
    Flag {
        name: "max-frame-size",
        value: Some("SIZE"),
        help: "refuse longer messages (default 1GiB)",
        set: |to, text| size(text).map(|limit| to.limits = to.limits.max_frame_size(limit)),
    },
    Flag {
        name: "max-calls",
        value: Some("COUNT"),
        help: "refuse more calls running at once (default 10000)",
        set: |to, text| count(text).map(|limit| to.limits = to.limits.max_calls(limit)),
    },
    Flag {
        name: "allow-remote",
        value: None,
        help: "use TCP beyond loopback; the peer can run any code",
        set: |to, text| switch(text).map(|on| to.policy.remote = on),
    },
    Flag {
        name: "allow-other-users",
        value: None,
        help: "serve this host's other users over TCP",
        set: |to, text| switch(text).map(|on| to.policy.other_users = on),
    },
    Flag {
        name: "quiet-exit",
        value: None,
        help: "say nothing when JIT'd code calls exit",
        set: |to, text| switch(text).map(|on| to.watch.quiet_exit = on),
    },
    Flag {
        name: "recover",
        value: None,
        help: "go on after a REPL's cell that fails or is interrupted",
        set: |to, text| switch(text).map(|on| to.recover = on),
    },
    Flag {
        name: "log",
        value: Some("LEVEL"),
        help: "with debug, print every message decoded (default off)",
        set: |to, text| choice(text, &["debug"], &["off"]).map(|on| to.log = on),
    },
];

impl Flag {
    fn variable(&self) -> String {
        format!("JITPORT_{}", self.name.to_uppercase().replace('-', "_"))
    }

    /// `origin` is the flag or the variable, as the user spelled it.
    fn apply(&self, settings: &mut Settings, origin: &str, value: &str) -> Result<(), String> {
        (self.set)(settings, value.trim())
            .map_err(|why| format!("{origin}={}: {why}", shown(value)))
    }
}

fn time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.ok_or_else(|| "expected a time above zero with its unit, such as 1s or 250ms".into())
}

fn size(text: &str) -> Result<usize, String> {
    let size = parse_size::parse_size(text).ok().and_then(|size| size.try_into().ok());
    size.filter(|&size| size > 0).ok_or_else(|| "expected a size above zero, such as 512MiB".into())
}

fn count(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| "expected a number above zero".into())
}

fn switch(text: &str) -> Result<bool, String> {
    choice(text, &["1", "true", "yes", "on"], &["0", "false", "no", "off"])
}

fn choice(text: &str, on: &[&str], off: &[&str]) -> Result<bool, String> {
    let is_one_of = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_one_of(on) || is_one_of(off) {
        return Ok(is_one_of(on));
    }
    Err(format!("expected {} or {}", on[0], off[0]))
}

impl Settings {
    fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, String> {
        let mut settings = Self::default();
        for flag in FLAGS {
            let name = flag.variable();
            if let Some(value) = variable(&name).filter(|value| !value.is_empty()) {
                flag.apply(&mut settings, &name, &value.to_string_lossy())?;
            }
        }
        Ok(settings)
    }
}

/// The limits on an executor's process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessLimits {
    /// How long a call may run.
    pub call_timeout: Option<Duration>,
    /// How many bytes may be resident.
    pub max_memory: Option<u64>,
}

/// The limits that an executor would take from this process's environment.
///
/// # Errors
///
/// What is wrong with one of the executor's variables.
pub fn limits_from_environment() -> Result<ProcessLimits, String> {
    let watch = Settings::from_variables(|name| std::env::var_os(name))?.watch;
    Ok(ProcessLimits { call_timeout: watch.call_timeout, max_memory: watch.max_memory })
}

impl Request {
    pub(super) fn parse(
        args: impl IntoIterator<Item = OsString>,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, String> {
        let mut settings = Settings::from_variables(variable)?;
        let mut args = args.into_iter().map(|arg| arg.to_string_lossy().into_owned());
        let mut words = Vec::new();
        while let Some(arg) = args.next() {
            let (spelled, attached) =
                arg.split_once('=').map_or((&*arg, None), |(a, b)| (a, Some(b)));
            match FLAGS.iter().find(|flag| spelled.strip_prefix("--") == Some(flag.name)) {
                Some(flag) => {
                    let value = match (attached, flag.value) {
                        (Some(value), _) => value.to_owned(),
                        (None, None) => "true".to_owned(),
                        (None, Some(_)) => args.next().ok_or(format!("{spelled} needs a value"))?,
                    };
                    flag.apply(&mut settings, spelled, &value)?;
                }
                None if arg == "--help" || arg == "-h" => return Ok(Self::Print(usage())),
                None if arg == "--version" || arg == "-V" => {
                    return Ok(Self::Print(VERSION.into()));
                }
                None if arg.starts_with('-') => {
                    return Err(format!("unknown option {}", shown(&arg)));
                }
                // LLVM's own test suite passes words like `test-jitloadergdb` before the channel.
                None if arg.starts_with("test-") && words.is_empty() => {}
                None => words.push(arg),
            }
        }
        Ok(Self::Serve(Options { channel: Channel::parse(&words)?, settings }))
    }
}

pub(super) fn usage() -> String {
    let mut text = String::from(
        "Usage: jitport-executor CHANNEL [OPTIONS]

Holds and runs the code that a controller links, such as llvm-jitlink --oop-executor=PATH.

Channels:
  filedescs=IN,OUT  or  IN OUT   inherited descriptors
  filedescs=FD,FD ring           a shared-memory ring, offered on one Unix socket
  stdio                          standard input and output
  listen=HOST:PORT               one TCP connection; port 0 prints the port chosen
  tcp:listen=HOST:PORT  tcp:connect=HOST:PORT  socket:adopt=FD
                                 the provisional forms of LLVM's development line

Options, each also a variable (--call-timeout is JITPORT_CALL_TIMEOUT):",
    );
    for Flag { name, value, help, .. } in FLAGS {
        let spelled = format!("--{name} {}", value.unwrap_or_default());
        let _ = write!(text, "\n  {spelled:<23} {help}");
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    fn parse(line: &str, variables: &[(&str, &str)]) -> Result<Options, String> {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        match Request::parse(line.split_whitespace().map(OsString::from), variable)? {
            Request::Serve(options) => Ok(options),
            Request::Print(text) => Err(text),
        }
    }

    #[test]
    fn a_flag_overrides_its_variable_and_an_empty_variable_is_unset() {
        let variables = [
            ("JITPORT_CALL_TIMEOUT", "1s"),
            ("JITPORT_MAX_MEMORY", " 512MiB\r"),
            ("JITPORT_ALLOW_REMOTE", "YES"),
            ("JITPORT_LOG", ""),
        ];
        let line = "test-x --call-timeout 250ms 3 4 --allow-remote=0 --quiet-exit --max-calls=7";
        let Options { channel, settings } = parse(line, &variables).unwrap();
        assert_eq!(channel, Channel::Descriptors { input: 3, output: 4 });
        let (call_timeout, max_memory) = (Some(Duration::from_millis(250)), Some(512 << 20));
        let watch = MonitorOptions { call_timeout, max_memory, quiet_exit: true };
        let limits = Limits::new().max_calls(7);
        assert_eq!(settings, Settings { watch, limits, ..Settings::default() });
    }

    #[test]
    fn a_mistake_is_named_as_the_user_spelled_it() {
        for (line, variables, message) in [
            (
                "stdio",
                &[("JITPORT_CALL_TIMEOUT", "5")][..],
                "JITPORT_CALL_TIMEOUT=5: expected a time",
            ),
            ("stdio", &[("JITPORT_LOG", "a\nb")], r"JITPORT_LOG=a\nb: expected debug or off"),
            ("stdio --max-memory=0", &[], "--max-memory=0: expected a size"),
            ("stdio --max-memory", &[], "--max-memory needs a value"),
            ("stdio --fast", &[], "unknown option --fast"),
            ("filedescs=3", &[], "filedescs=3 is not a channel"),
            ("filedescs=3,-1", &[], "filedescs=3,-1 is not a channel"),
            ("", &[], "no channel"),
        ] {
            let mistake = parse(line, variables).unwrap_err();
            assert!(mistake.starts_with(message), "{mistake}");
        }
    }

    /// Numbers of any length with units, and anything else.
    const VALUE: &str = r"-?[0-9]{0,22}(\.[0-9]{0,22})?(e[0-9]{1,3})? ?(ms|s|y|KiB|EiB)?|on|debug|[=,:\n\x1b é]{0,3}";
    const CHANNEL: &str = r"(filedescs=|socket:adopt=|listen=|-|--|test-)?[-0-9,=\n\x1b]{0,12}";

    proptest! {
        #![proptest_config(seeded(1024))]

        #[test]
        fn a_flag_means_what_its_variable_does(flag in 0..FLAGS.len(), value in VALUE) {
            let flag = &FLAGS[flag];
            let args = ["stdio".into(), format!("--{}={value}", flag.name).into()];
            let by_flag = Request::parse(args, |_| None).ok();
            let by_variable = parse("stdio", &[(&flag.variable(), &value)]).ok().map(Request::Serve);
            prop_assert!(value.is_empty() || by_flag == by_variable);
        }

        #[test]
        fn a_mistake_is_one_plain_line(args in prop::collection::vec(CHANNEL, 0..3), value in VALUE) {
            let variable = |name: &str| (name.len() % 8 == args.len()).then(|| (&value).into());
            if let Err(mistake) = Request::parse(args.iter().map(OsString::from), variable) {
                prop_assert!(!mistake.contains(char::is_control), "{mistake:?}");
            }
        }
    }
}
