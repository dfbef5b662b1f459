//! Draws `docs/benchmarks.svg` from the benchmarks' output in `docs/benchmarks.md`.

use std::path::{Path, PathBuf};
use std::{fs, io};

const WIDTH: usize = 960;
const LINE: usize = 16;
/// Where the two sides are level, and how far a bar grows when its ratio doubles.
const LEVEL: f64 = 520.0;
const DOUBLING: f64 = 46.0;

const STYLE: &str = "text{font:12px sans-serif;fill:#222}.peer{font-weight:bold}\
    .met{fill:#2a7ab0}.missed{fill:#e08a1e}.target{stroke:#000;stroke-width:2}.grid{stroke:#ccc}";

#[derive(Debug, PartialEq)]
enum Line<'a> {
    Peer(&'a str),
    Row { name: &'a str, ratio: f64, target: f64, is_missed: bool },
}

fn main() -> io::Result<()> {
    fs::write(page("svg"), draw(&fs::read_to_string(page("md"))?))
}

fn page(extension: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/benchmarks").with_extension(extension)
}

/// A heading of a table, or a row whose target is a ratio.
fn parse(line: &str) -> Option<Line<'_>> {
    let cells: Vec<_> = line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect();
    let times = |cell: &str| cell.strip_suffix('x')?.parse().ok();
    match cells[..] {
        [peer, "ours", ..] => Some(Line::Peer(peer)),
        [name, .., ratio, target] | [name, .., ratio, target, "MISSED"]
            if let (Some(ratio), Some(target)) = (times(ratio), times(target)) =>
        {
            Some(Line::Row { name, ratio, target, is_missed: line.ends_with("MISSED") })
        }
        _ => None,
    }
}

fn draw(output: &str) -> String {
    let mut lines: Vec<_> = output.lines().filter_map(parse).collect();
    // A table that has only limits leaves a heading without rows.
    lines.reverse();
    lines.dedup_by(|one, next| matches!((one, next), (Line::Peer(_), Line::Peer(_))));
    lines.reverse();

    let (height, x) = (LINE * (lines.len() + 3), |ratio: f64| LEVEL + DOUBLING * ratio.log2());
    let mut svg = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}">"#),
        format!(r#"<style>{STYLE}</style><rect width="100%" height="100%" fill="white"/>"#),
        text(
            "",
            8.0,
            LINE,
            "The peer's cost over jitport's. A tick is the target; orange misses it.",
        ),
    ];
    for ratio in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0] {
        svg.push(text("", x(ratio) - 8.0, LINE, &format!("{ratio}x")));
        svg.push(format!(r#"<path class="grid" d="M{} {}V{height}"/>"#, x(ratio), LINE + 6));
    }
    for (line, y) in lines.iter().zip((3 * LINE..).step_by(LINE)) {
        match *line {
            Line::Peer(peer) => svg.push(text("peer", 8.0, y, peer)),
            Line::Row { name, ratio, target, is_missed } => {
                let (class, top) = (if is_missed { "missed" } else { "met" }, y - 10);
                svg.extend([
                    text("", 20.0, y, name),
                    format!(
                        r#"<path class="{class}" d="M{LEVEL} {top}H{:.0}v11H{LEVEL}"/>"#,
                        x(ratio)
                    ),
                    format!(r#"<path class="target" d="M{:.0} {}v13"/>"#, x(target), top - 1),
                    text("", x(ratio.max(target).max(1.0)) + 6.0, y, &format!("{ratio}x")),
                ]);
            }
        }
    }
    svg.join("\n") + "\n</svg>\n"
}

fn text(class: &str, x: f64, y: usize, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text class="{class}" x="{x:.0}" y="{y}">{words}</text>"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_with_a_ratio_for_a_target_are_read() {
        let row =
            |is_missed| Some(Line::Row { name: "a call", ratio: 0.5, target: 2.0, is_missed });
        assert_eq!(parse("a call     180 ns    90.0 ns    0.50x       2x"), row(false));
        assert_eq!(parse("a call     180 ns    90.0 ns    0.50x       2x  MISSED"), row(true));
        assert_eq!(parse("idle          278          0    0.00x     ≤ 1000"), None);
    }

    #[test]
    fn the_chart_shows_the_figures_in_the_manual() {
        let [figures, chart] = ["md", "svg"].map(|kind| fs::read_to_string(page(kind)).unwrap());
        assert!(chart == draw(&figures), "run `cargo run -p jitport-tests --bin chart`");
    }
}
