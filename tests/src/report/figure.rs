//! What a row measures, and what it should reach.

/// A cost, so less is better. State a throughput as the time for one item.
#[derive(Clone, Debug)]
pub struct Figure {
    pub(super) name: String,
    pub(super) unit: Unit,
    pub(super) target: Target,
}

impl Figure {
    /// A cost in `unit`.
    pub fn new(name: impl Into<String>, unit: Unit, target: Target) -> Self {
        Self { name: name.into(), unit, target }
    }

    /// A time.
    pub fn seconds(name: impl Into<String>, target: Target) -> Self {
        Self::new(name, Unit::Seconds, target)
    }

    /// An amount of memory.
    pub fn bytes(name: impl Into<String>, target: Target) -> Self {
        Self::new(name, Unit::Bytes, target)
    }
}

/// What a cost is counted in.
#[derive(Clone, Copy, Debug)]
pub enum Unit {
    /// Shown from nanoseconds up.
    Seconds,
    /// Shown in powers of 1,024.
    Bytes,
    /// A plain number, of mappings or system calls for instance.
    Count,
}

impl Unit {
    pub(super) fn show(self, cost: f64) -> String {
        match self {
            Self::Seconds => scaled(cost * 1e9, 1000.0, ["ns", "µs", "ms", "s"]),
            Self::Bytes => scaled(cost, 1024.0, ["B", "KiB", "MiB", "GiB"]),
            Self::Count => format!("{cost:.0}"),
        }
    }
}

/// Three significant digits, in the largest of `units` that leaves a whole part.
fn scaled(mut value: f64, step: f64, units: [&str; 4]) -> String {
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = match value {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$} {}", units[unit])
}

/// What jitport's cost should reach.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The peer's cost is at least this many times ours.
    Ratio(f64),
    /// Our cost is at most this, whatever the peer's is.
    AtMost(f64),
    /// Nothing: the row is there for comparison.
    None,
}

impl Target {
    pub(super) fn is_met(self, ours: f64, peer: f64) -> bool {
        match self {
            Self::Ratio(ratio) => peer >= ours * ratio,
            Self::AtMost(limit) => ours <= limit,
            Self::None => true,
        }
    }

    pub(super) fn show(self, unit: Unit) -> String {
        match self {
            Self::Ratio(ratio) => format!("{ratio}x"),
            Self::AtMost(limit) => format!("≤ {}", unit.show(limit)),
            Self::None => "-".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_are_shown_to_three_digits() {
        assert_eq!(Unit::Seconds.show(0.0), "0 ns");
        assert_eq!(Unit::Seconds.show(46.04e-6), "46.0 µs");
        assert_eq!(Unit::Seconds.show(267.4e-6), "267 µs");
        assert_eq!(Unit::Seconds.show(1500.0), "1500 s");
        assert_eq!(Unit::Bytes.show(5.1 * 1024.0 * 1024.0), "5.10 MiB");
    }
}
