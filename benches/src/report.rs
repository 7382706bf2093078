//! Updates results.md, and the chart and the table of docs/performance.md.

use std::fmt::Write;
use std::path::Path;

const TABLE_HEADER: &str = "| Work | Ours | Peer | Peer's | Ratio |\n|---|---|---|---|---|\n";

/// The rows of the summary in docs/performance.md: the label there, the prefix of the row in results.md, and
/// the peer.
const SUMMARY_ROWS: &[(&str, &str, &str)] = &[
    ("CPU, 4,000 writers on one limiter", "CPU: 4,000 writers of 2000 B on one", "async-speed-limit"),
    ("CPU, 4,000 writers on one limiter", "CPU: 4,000 writers of 2000 B on one", "async-speed-limit, tuned"),
    (
        "CPU, 4,000 writers on children",
        "CPU: 4,000 writers of 2000 B each on a 100 kB/s child",
        "async-speed-limit",
    ),
    (
        "CPU, 4,000 writers on children",
        "CPU: 4,000 writers of 2000 B each on a 100 kB/s child",
        "async-speed-limit, tuned",
    ),
    (
        "CPU, 4,000 writers on their own limiters",
        "CPU: 4,000 writers of 2000 B each on its own",
        "async-speed-limit",
    ),
    (
        "CPU, 4,000 writers on their own limiters",
        "CPU: 4,000 writers of 2000 B each on its own",
        "async-speed-limit, tuned",
    ),
    ("CPU, 20,000 waiters on one limiter", "CPU: 20,000 waiters", "throttle-net"),
    ("CPU, 4,000 tasks on their own limiters", "CPU: 4,000 tasks", "governor"),
    ("CPU, TCP at 1 MB/s each", "CPU per byte: 200 TCP", "async-speed-limit"),
    ("CPU, TCP at 10 kB/s each", "CPU per byte: 2,000 TCP", "async-speed-limit"),
    ("the same with equal bursts", "CPU per byte: 2,000 TCP", "async-speed-limit, tuned"),
    ("a small write, over 2,048 limiters", "a 64-byte write, spread", "async-speed-limit"),
    ("the error in the gaps between datagrams", "the 90th percentile of the error", "`iperf3 -u`"),
    ("an admit, over 2,048 limiters", "admit, spread", "governor"),
    ("a keyed call every 100 µs", "a keyed call every", "governor"),
    (
        "CPU per message, 100 tenants at their limits, with permits",
        "CPU per message, 100 tenants at",
        "a task per tenant",
    ),
    (
        "CPU per message, 100 tenants below them, with permits",
        "CPU per message, 100 tenants below",
        "a task per tenant",
    ),
    (
        "CPU per message, 10,000 tenants below them, with permits",
        "CPU per message, 10000 tenants below",
        "a task per tenant",
    ),
    ("simulating 10,000 round trips", "real time to simulate 10,000", "turmoil"),
    ("simulating 100 MB in writes of 8 kB", "real time to simulate 100 MB in writes of 8", "turmoil"),
    ("simulating 100,000 datagrams", "real time to simulate 100,000 datagrams", "turmoil-net"),
    ("tight loop: an admit, ample burst", "admit, ample burst |", "governor"),
    ("tight loop: a denial", "deny |", "governor"),
    ("tight loop: a decision on 1,000 keys", "a keyed decision, 1000 integer keys |", "governor"),
    ("tight loop: an admitted HTTP request", "the layer's own cost, an admitted", "tower_governor"),
    (
        "decisions per second on Redis, 100,000 keys",
        "exact decisions per second, 256 callers, 100000",
        "trypema",
    ),
];

/// Replaces the section of `group` in results.md with `rows`, keeps the sections of the other `groups`, and
/// regenerates the summary.
pub fn write_results(groups: &[&str], group: &str, rows: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let old_text = std::fs::read_to_string(root.join("results.md")).unwrap_or_default();
    let mut text = String::from(
        "# All results\n\nThe benchmark writes this file. [docs/performance.md](../docs/performance.md) has the method.\n",
    );
    for &name in groups {
        // The rows of a matrix group start with an empty line and include their own header.
        let new_section =
            format!("{}{}", if rows.starts_with('\n') { "" } else { TABLE_HEADER }, rows.trim_start());
        let old_section =
            old_text.split("\n## ").find_map(|section| section.strip_prefix(name)?.strip_prefix("\n\n"));
        if let Some(section) = if name == group { Some(new_section.as_str()) } else { old_section } {
            write!(text, "\n## {name}\n\n{section}").unwrap();
        }
    }
    std::fs::write(root.join("results.md"), &text).unwrap();

    let summary = Vec::from_iter(SUMMARY_ROWS.iter().filter_map(|&(name, prefix, peer)| {
        let rows =
            text.lines().filter(|row| row.strip_prefix("| ").is_some_and(|row| row.starts_with(prefix)));
        let cells =
            rows.map(|row| Vec::from_iter(row.split('|').map(str::trim))).find(|cells| cells[3] == peer)?;

        Some(SummaryRow {
            name,
            ours: cells[2],
            peer,
            theirs: cells[4],
            ratio: cells[5].trim_end_matches('x').parse().ok()?,
        })
    }));
    std::fs::write(root.join("../docs/performance.svg"), render_chart(&summary)).unwrap();
    let page = std::fs::read_to_string(root.join("../docs/performance.md")).unwrap();
    let (before, rest) = page.split_once("| Work |").unwrap();
    let after = rest.split_once("\n\n").unwrap().1;
    std::fs::write(
        root.join("../docs/performance.md"),
        format!("{before}{}\n{after}", format_table(&summary)),
    )
    .unwrap();
}

struct SummaryRow<'a> {
    name: &'a str,
    ours: &'a str,
    peer: &'a str,
    theirs: &'a str,
    ratio: f64,
}

fn format_table(rows: &[SummaryRow]) -> String {
    let mut text = String::from("| Work | Ours | Peer | Peer's | Our speed |\n|---|---|---|---|---|\n");
    for SummaryRow { name, ours, peer, theirs, ratio } in rows {
        let [ours, theirs] = [ours, theirs].map(|cell| cell.split(", ").next().unwrap());
        writeln!(text, "| {name} | {ours} | {peer} | {theirs} | {ratio}x |").unwrap();
    }
    text
}

/// Returns an SVG with one bar per ratio, on a logarithmic scale.
fn render_chart(rows: &[SummaryRow]) -> String {
    let x = |ratio: f64| 600.0 + 38.0 * ratio.clamp(0.1, 64.0).log2();
    let height = rows.len() * 22 + 40;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 900 {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='900' height='{height}' fill='white'/>\n"
    );
    for (ratio, label) in [(0.25, "a quarter"), (1.0, "equal"), (2.0, "2x"), (8.0, "8x"), (32.0, "32x")] {
        let x = x(ratio);
        writeln!(svg, "<path d='M{x} 24V{height}' stroke='#ccc'/><text x='{x}' y='16' text-anchor='middle'>{label}</text>").unwrap();
    }
    for (SummaryRow { name, peer, ratio, .. }, y) in rows.iter().zip((30..).step_by(22)) {
        let (left, right, colour) =
            if *ratio < 1.0 { (x(*ratio), x(1.0), "#d55e00") } else { (x(1.0), x(*ratio), "#0072b2") };
        let peer = peer.trim_matches('`');
        let baseline = y + 12;
        let width = right - left;
        writeln!(
            svg,
            "<text x='8' y='{baseline}'>{name} <tspan fill='#666'>({peer})</tspan></text>\
             <rect x='{left:.0}' y='{y}' width='{width:.0}' height='16' fill='{colour}'/><text x='{:.0}' y='{baseline}'>{ratio}x</text>",
            right + 5.0
        )
        .unwrap();
    }
    svg + "</svg>\n"
}
