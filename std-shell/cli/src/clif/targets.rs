//! Which of a file's `target` lines this host can run.

use cranelift_reader::IsaSpec;
use jitport_cranelift::cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use target_lexicon::{HOST, OperatingSystem, Triple};

use super::FileError;

/// The `target` lines. Cranelift's reader skips the targets that it was built without, so it cannot
/// tell a file that is only for those from one that names no target.
#[derive(Default)]
pub(super) struct Header {
    ours: Vec<String>,
    others: Vec<String>,
    /// Whether a `test run` line says that the file was written for Cranelift's own runner.
    pub(super) is_filetest: bool,
}

impl Header {
    /// Blanks the other targets' lines, and the `set` lines that only they would get.
    pub(super) fn take_from(lines: &mut [&str]) -> Self {
        let (mut this, mut settings, mut only_for_others) = (Self::default(), vec![], vec![]);
        for line in lines {
            let words: Vec<_> = line.split_whitespace().collect();
            match words[..] {
                ["test", "run"] => this.is_filetest = true,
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

    pub(super) fn reason_to_skip(&self) -> Option<String> {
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
    pub(super) missing_features: Vec<&'static str>,
}

/// A file that names no target gets this CPU, with all that it supports.
pub(super) fn of(header: &Header, spec: &IsaSpec) -> Result<Vec<Target>, FileError> {
    let native = |flags| {
        cranelift_native::builder().map_err(FileError::new)?.finish(flags).map_err(FileError::new)
    };
    match spec {
        IsaSpec::None(flags) => Ok(vec![Target {
            label: String::new(),
            isa: native(flags.clone())?,
            missing_features: Vec::new(),
        }]),
        IsaSpec::Some(isas) => {
            let target = |(isa, label): (&OwnedTargetIsa, &String)| {
                let present = features(&*native(isa.flags().clone())?);
                let missing_features =
                    features(&**isa).into_iter().filter(|it| !present.contains(it));
                Ok(Target {
                    label: label.clone(),
                    isa: isa.clone(),
                    missing_features: missing_features.collect(),
                })
            };
            isas.iter().zip(&header.ours).map(target).collect()
        }
    }
}

fn features(isa: &dyn TargetIsa) -> Vec<&'static str> {
    let enabled = isa.isa_flags().into_iter().filter(|flag| flag.as_bool() == Some(true));
    enabled.filter_map(|flag| flag.name.strip_prefix("has_")).collect()
}
