//! An SVG report: utilisation and queue length over time, and how long jobs waited.

use remuda_common::base::{error::excerpt, units::Seconds};

use crate::{Replay, Trace, report::metrics::seconds};

const WIDTH: f64 = 960.0;
const PLOT: (f64, f64) = (860.0, 170.0);
const LEFT: f64 = 70.0;
const TOP: f64 = 100.0;
const PANEL_HEIGHT: f64 = 240.0;
const POINTS: usize = 215;
/// These stay apart for readers who are colour-blind.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555"];
const WAIT_TICKS: [u64; 8] = [0, 10, 60, 600, 3600, 21_600, 86_400, 604_800];

struct Panel {
    title: &'static str,
    /// One for each run, each of evenly spaced values.
    lines: Vec<Vec<f64>>,
    top: f64,
    unit: &'static str,
    /// From 0 to 1 along the axis, with a label.
    ticks: Vec<(f64, String)>,
}

fn escaped(text: &str) -> String {
    excerpt(text, 100).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// The mean over each slice of the period, of amounts that each last from one time to another.
fn over_time(spells: impl Iterator<Item = (i64, i64, f64)>, (first, last): (i64, i64)) -> Vec<f64> {
    let position = |at: i64| {
        ((at - first) as f64 / (last - first).max(1) as f64 * POINTS as f64)
            .clamp(0.0, POINTS as f64)
    };
    let mut steps = vec![0.0; POINTS + 2];
    for (at, change) in spells.flat_map(|(from, until, amount)| [(from, amount), (until, -amount)])
    {
        let at = position(at);
        steps[at as usize] += change * (1.0 - at.fract());
        steps[at as usize + 1] += change * at.fract();
    }
    let levels = steps.iter().scan(0.0, |level, step| {
        *level += step;
        Some(f64::max(*level, 0.0))
    });
    levels.take(POINTS).collect()
}

/// The next of 4, 8, 20, 40, 80, 200, ..., whose quarters are round.
fn round_top(most: f64) -> f64 {
    (0..12)
        .flat_map(|power| [4.0, 8.0, 20.0].map(|top| top * 10f64.powi(power)))
        .find(|top| *top >= most)
        .unwrap_or(most)
}

fn time_ticks(length_s: f64) -> Vec<(f64, String)> {
    let steps = [1, 10, 60, 600, 3600, 21_600, 86_400, 432_000, 2_592_000, 31_536_000];
    let step = steps
        .into_iter()
        .find(|step| length_s / *step as f64 <= 12.0)
        .unwrap_or(length_s as u64 / 10);
    (0..=length_s as u64 / step)
        .map(|count| ((count * step) as f64 / length_s, Seconds(count * step).to_string()))
        .collect()
}

fn panels(trace: &Trace, runs: &[(String, Replay)]) -> [Panel; 3] {
    let periods = || runs.iter().map(|(_, run)| run.period(trace));
    let period =
        (periods().map(|p| p.0).min().unwrap_or(0), periods().map(|p| p.1).max().unwrap_or(0));
    let ticks = time_ticks(seconds(period.1 - period.0).max(1.0));
    let each = |line: &dyn Fn(&Replay) -> Vec<f64>| {
        runs.iter().map(|(_, run)| line(run)).collect::<Vec<_>>()
    };
    let used = each(&|run| {
        over_time(
            run.usage(trace).map(|(held, part)| (held.from_ms, held.until_ms, part * 100.0)),
            period,
        )
    });
    let queued = each(&|run| {
        over_time(run.each_job(trace).map(|(job, ran)| (job.submit_ms, ran.start_ms, 1.0)), period)
    });

    let waits = |run: &Replay| {
        run.each_job(trace)
            .map(|(job, ran)| seconds(ran.start_ms - job.submit_ms))
            .collect::<Vec<_>>()
    };
    let axis = runs.iter().flat_map(|(_, run)| waits(run)).fold(60.0, f64::max).ln_1p();
    let started = each(&|run| {
        let mut waits = waits(run);
        waits.sort_by(f64::total_cmp);
        let within = |point: usize| {
            waits.partition_point(|wait| wait.ln_1p() <= axis * point as f64 / (POINTS - 1) as f64)
        };
        (0..POINTS).map(|point| within(point) as f64 * 100.0 / waits.len().max(1) as f64).collect()
    });
    let wait_ticks =
        WAIT_TICKS.map(|wait| ((wait as f64).ln_1p() / axis, Seconds(wait).to_string()));
    let top = round_top(queued.iter().flatten().copied().fold(0.0, f64::max));
    [
        Panel {
            title: "Utilisation, by time since the first job",
            lines: used,
            top: 100.0,
            unit: "%",
            ticks: ticks.clone(),
        },
        Panel { title: "Jobs waiting", lines: queued, top, unit: "", ticks },
        Panel {
            title: "Jobs that started within a given wait",
            lines: started,
            top: 100.0,
            unit: "%",
            ticks: wait_ticks.into_iter().filter(|(at, _)| *at <= 1.0).collect(),
        },
    ]
}

impl Panel {
    fn draw(&self, y: f64) -> Vec<String> {
        let (width, height) = PLOT;
        let mut parts = vec![format!(
            r#"<text x="{LEFT}" y="{}" font-weight="bold" font-size="14">{}</text>"#,
            y - 12.0,
            self.title
        )];
        for quarter in (0..=4).map(|quarter| f64::from(quarter) / 4.0) {
            let y = y + height * (1.0 - quarter);
            let label = self.top * quarter;
            parts.push(format!(r##"<path d="M{LEFT} {y}h{width}" stroke="#ddd"/>"##));
            parts.push(format!(
                r#"<text x="{}" y="{}" text-anchor="end">{label}{}</text>"#,
                LEFT - 8.0,
                y + 4.0,
                self.unit
            ));
        }
        for (at, label) in &self.ticks {
            parts.push(format!(
                r#"<text x="{:.1}" y="{}" text-anchor="middle">{label}</text>"#,
                LEFT + at * width,
                y + height + 18.0
            ));
        }
        for (line, colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
            let point = |(at, value): (usize, &f64)| {
                format!(
                    "{:.1},{:.1}",
                    LEFT + width * at as f64 / (POINTS - 1) as f64,
                    y + height * (1.0 - value / self.top)
                )
            };
            let points = line.iter().enumerate().map(point).collect::<Vec<_>>().join(" ");
            parts.push(format!(
                r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#
            ));
        }
        parts
    }
}

pub fn chart(title: &str, trace: &Trace, runs: &[(String, Replay)]) -> String {
    let legend_rows = runs.len().div_ceil(4).saturating_sub(1) as f64 * 20.0;
    let height = TOP + legend_rows + 3.0 * PANEL_HEIGHT - 30.0;
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
        ),
        format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        format!(
            r#"<text x="{LEFT}" y="30" font-size="18" font-weight="bold">{}</text>"#,
            escaped(title)
        ),
    ];
    for ((position, (name, _)), colour) in runs.iter().enumerate().zip(COLOURS.iter().cycle()) {
        let x = LEFT + 215.0 * (position % 4) as f64;
        let y = 55 + 20 * (position / 4);
        parts.push(format!(r#"<path d="M{x} {}h24" stroke="{colour}" stroke-width="3"/>"#, y - 4));
        parts.push(format!(r#"<text x="{}" y="{y}">{}</text>"#, x + 30.0, escaped(name)));
    }
    for (panel, row) in panels(trace, runs).iter().zip(0..) {
        parts.extend(panel.draw(TOP + legend_rows + f64::from(row) * PANEL_HEIGHT));
    }
    parts.join("\n") + "\n</svg>\n"
}
