//! Which of a file's `target` lines this host can run.

use cranelift_reader::IsaSpec;
use jitport_cranelift::cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use target_lexicon::{HOST, OperatingSystem, Triple};

use super::Mistake;

/// The `target` lines. Cranelift's reader passes over those that it was built without, so it cannot
/// tell a file for others from one for all.
#[derive(Default)]
pub(super) struct Header {
    ours: Vec<String>,
    others: Vec<String>,
}

impl Header {
    /// Blanks the other targets' lines, and the `set` lines that only they would get.
    pub(super) fn take_from(lines: &mut [&str]) -> Self {
        let (mut this, mut settings, mut only_for_others) = (Self::default(), vec![], vec![]);
        for line in lines {
            let words: Vec<_> = line.split_whitespace().collect();
            match words[..] {
                [] | ["test", ..] => {}
                ["set", ..] => settings.push(line),
                ["target", name, ..] if name.parse().is_ok_and(|triple| !is_host(&triple)) => {
                    *line = "";
                    this.others.push(name.into());
                    only_for_others.append(&mut settings);
                }
                ["target", ..] => {
                    this.ours.push(words.join(" "));
                    settings.clear();
                    only_for_others.clear();
                }
                _ => break,
            }
        }
        only_for_others.into_iter().for_each(|line| *line = "");
        this
    }

    pub(super) fn meant_for_others(&self) -> Option<String> {
        let reason = || format!("it is for {}, and this host is {HOST}", self.others.join(", "));
        (self.ours.is_empty() && !self.others.is_empty()).then(reason)
    }
}

fn is_host(triple: &Triple) -> bool {
    triple.architecture == HOST.architecture
        && [OperatingSystem::Unknown, HOST.operating_system].contains(&triple.operating_system)
}

pub(super) struct Target {
    /// Its line in the file.
    pub(super) label: String,
    pub(super) isa: OwnedTargetIsa,
    /// The features that it asks for and this CPU does not have.
    pub(super) lacking: Vec<&'static str>,
}

/// A file that names no target gets this CPU, with all that it supports.
pub(super) fn of(header: &Header, spec: &IsaSpec) -> Result<Vec<Target>, Mistake> {
    let native = |flags| {
        cranelift_native::builder().map_err(Mistake::new)?.finish(flags).map_err(Mistake::new)
    };
    match spec {
        IsaSpec::None(flags) => Ok(vec![Target {
            label: String::new(),
            isa: native(flags.clone())?,
            lacking: Vec::new(),
        }]),
        IsaSpec::Some(isas) => {
            let target = |(isa, label): (&OwnedTargetIsa, &String)| {
                let present = features(&*native(isa.flags().clone())?);
                let lacking = features(&**isa).into_iter().filter(|it| !present.contains(it));
                Ok(Target { label: label.clone(), isa: isa.clone(), lacking: lacking.collect() })
            };
            isas.iter().zip(&header.ours).map(target).collect()
        }
    }
}

fn features(isa: &dyn TargetIsa) -> Vec<&'static str> {
    let enabled = isa.isa_flags().into_iter().filter(|flag| flag.as_bool() == Some(true));
    enabled.filter_map(|flag| flag.name.strip_prefix("has_")).collect()
}
