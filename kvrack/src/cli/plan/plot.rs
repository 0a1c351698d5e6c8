//! The hit ratio by capacity, as SVG.

use std::fmt::{self, Formatter};

use kvrack_backend::show_size;

use super::{cells::Cell, optimal::OPTIMAL, report::Report};
use crate::cli::{
    output::{count, plain},
    trace::CHUNK_TOKENS,
};

/// The edges of the axes, in a picture of 760 by 440.
const LEFT: f64 = 64.0;
const RIGHT: f64 = 620.0;
const TOP: f64 = 72.0;
const BOTTOM: f64 = 376.0;
/// Between an edge and the outermost capacity.
const INSET: f64 = 24.0;
/// The least room for a capacity's label.
const LABEL: f64 = 70.0;

/// The picture has its own background, so it is readable on a page of either kind.
const STYLE: &str = "@media (prefers-color-scheme: dark) { .page { fill: #0d1117 } \
                     .ink { fill: #e6edf3 } .grid { stroke: #30363d } }";
/// Okabe and Ito's colours, each with a marker of its own for readers who see none.
const LOOKS: [(&str, &str); 5] = [
    ("#0072b2", "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0z"),
    ("#d55e00", "m-4-4h8v8h-8z"),
    ("#009e73", "m0-5.5l5 9h-10z"),
    ("#cc79a7", "m0 5.5l5-9h-10z"),
    ("#e69f00", "m-2-5h4v3h3v4h-3v3h-4v-3h-3v-4h3z"),
];
const OPTIMAL_LOOK: (&str, &str) = ("#808080", "m0-5l5 5l-5 5l-5-5z");

pub(super) struct Plot<'a> {
    report: &'a Report,
    trace: &'a str,
    curves: Vec<&'a [Cell]>,
    /// The percent between two lines of the grid, and how many such steps there are.
    step: f64,
    steps: u32,
}

impl<'a> Plot<'a> {
    pub(super) fn new(report: &'a Report, trace: &'a str) -> Self {
        let most = report.results.iter().map(|cell| cell.hit_ratio * 100.0).fold(1.0, f64::max);
        let step = [0.2, 0.5, 1.0, 2.0, 5.0, 10.0].into_iter().find(|step| most <= step * 8.0);
        let step = step.unwrap_or(20.0);
        Self { report, trace, curves: report.curves(), step, steps: (most / step).ceil() as u32 }
    }

    fn x(&self, cell: &Cell) -> f64 {
        let (cells, log) = (self.curves[0], |cell: &Cell| (cell.capacity_chunks as f64).ln());
        let (low, high) = (log(&cells[0]), log(&cells[cells.len() - 1]));
        let along = if high > low { (log(cell) - low) / (high - low) } else { 0.5 };
        LEFT + INSET + along * (RIGHT - LEFT - 2.0 * INSET)
    }

    fn y(&self, percent: f64) -> f64 {
        BOTTOM - percent / (self.step * f64::from(self.steps)) * (BOTTOM - TOP)
    }

    fn axes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let grid = |f: &mut Formatter<'_>, path: String| {
            writeln!(f, r##"<path class="grid" d="{path}" fill="none" stroke="#d8dee4"/>"##)
        };
        for percent in (0..=self.steps).map(|step| f64::from(step) * self.step) {
            let (y, digits) = (self.y(percent), usize::from(self.step < 1.0));
            grid(f, format!("M{LEFT} {y:.1}H{RIGHT}"))?;
            text(f, (LEFT - 8.0, y + 4.0), "end", 13, &format!("{percent:.digits$}%"))?;
        }
        let mut free_from = 0.0;
        for cell in self.curves[0] {
            let x = self.x(cell);
            if x >= free_from {
                let label = cell.capacity_bytes.map_or(count(cell.capacity_chunks), show_size);
                grid(f, format!("M{x:.1} {TOP}V{}", BOTTOM + 5.0))?;
                text(f, (x, BOTTOM + 22.0), "middle", 13, &label)?;
                free_from = x + LABEL;
            }
        }
        let label = match self.report.chunk_bytes {
            Some(_) => "Capacity (log scale)".to_owned(),
            None => format!("Capacity in chunks of {CHUNK_TOKENS} tokens (log scale)"),
        };
        text(f, ((LEFT + RIGHT) / 2.0, BOTTOM + 48.0), "middle", 13, &label)
    }

    /// One policy's line, and its entry in the legend.
    fn curve(&self, f: &mut Formatter<'_>, index: usize) -> fmt::Result {
        let cells = self.curves[index];
        let policy = &cells[0].policy;
        let ((colour, marker), dashes) = match policy == OPTIMAL {
            true => (OPTIMAL_LOOK, r#" stroke-dasharray="6 4""#),
            false => {
                let before = self.curves[..index].iter().filter(|it| it[0].policy != OPTIMAL);
                (LOOKS[before.count() % LOOKS.len()], "")
            }
        };
        let point = |cell| format!("{:.1} {:.1}", self.x(cell), self.y(cell.hit_ratio * 100.0));
        let mut points: Vec<_> = cells.iter().map(point).collect();
        let (x, y) = (RIGHT + 18.0, TOP + 8.0 + 24.0 * index as f64);
        let line = format!("M{}M{x} {y}h36", points.join("L"));
        writeln!(
            f,
            r#"<path d="{line}" fill="none" stroke="{colour}" stroke-width="2"{dashes}/>"#
        )?;
        points.push(format!("{} {y}", x + 18.0));
        for point in points {
            writeln!(f, r#"<path d="M{point}{marker}" fill="{colour}"/>"#)?;
        }
        text(f, (x + 44.0, y + 4.0), "start", 13, policy)
    }
}

impl fmt::Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Report { requests, distinct_chunks, unbounded_hit_ratio, .. } = *self.report;
        let title = format!("Hit ratio by capacity: {}", self.trace);
        let (requests, distinct) = (count(requests), count(distinct_chunks));
        let unbounded = unbounded_hit_ratio * 100.0;
        let facts = format!(
            "{requests} requests, {distinct} distinct chunks, {unbounded:.1}% if unbounded"
        );

        let size = r#"width="760" height="440""#;
        let root = r#"xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 440" role="img""#;
        writeln!(f, r#"<svg {root} {size} font-family="sans-serif">"#)?;
        writeln!(f, "<title>{}</title>\n<style>{STYLE}</style>", escaped(&title))?;
        writeln!(f, r##"<rect class="page" {size} rx="6" fill="#ffffff"/>"##)?;
        text(f, (LEFT, 30.0), "start", 17, &title)?;
        text(f, (LEFT, 52.0), "start", 13, &facts)?;
        self.axes(f)?;
        // The first policy is drawn last, so that no other hides it.
        (0..self.curves.len()).rev().try_for_each(|index| self.curve(f, index))?;
        writeln!(f, "</svg>")
    }
}

fn text(f: &mut Formatter<'_>, at: (f64, f64), anchor: &str, size: u8, text: &str) -> fmt::Result {
    let place = format!(r#"x="{:.1}" y="{:.1}" text-anchor="{anchor}""#, at.0, at.1);
    let text = escaped(text);
    writeln!(f, r##"<text class="ink" {place} font-size="{size}" fill="#1f2328">{text}</text>"##)
}

fn escaped(text: &str) -> String {
    let text = plain(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
