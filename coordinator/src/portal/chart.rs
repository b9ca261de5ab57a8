//! Amounts over time, as SVG. The labels are HTML, so that they keep their size at any width.

use maud::{Markup, Render, html};
use remuda_common::base::{time::Timestamp, units::Seconds};

use super::parts::roughly;

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 200.0;

/// Each has its own kind of line, and not only its own colour.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stroke {
    /// Solid, over a dark area.
    Used,
    /// Dotted, over a light one.
    Held,
    /// Dashed.
    Limit,
}

pub(super) struct Series {
    pub label: &'static str,
    pub stroke: Stroke,
    /// None where nothing was measured.
    pub points: Vec<(Timestamp, Option<f64>)>,
}

pub(super) struct Chart {
    pub title: &'static str,
    pub period: [Timestamp; 2],
    /// For the two ends of the period, and its middle.
    pub times: [String; 3],
    pub unit: fn(f64) -> String,
    pub series: Vec<Series>,
}

pub(super) fn back_from_now(span: Seconds) -> [String; 3] {
    [
        format!("{} ago", roughly(span)),
        format!("{} ago", roughly(Seconds(span.0 / 2))),
        "now".to_owned(),
    ]
}

impl Stroke {
    fn class(self) -> &'static str {
        match self {
            Self::Used => "used",
            Self::Held => "held",
            Self::Limit => "limit",
        }
    }
}

impl Series {
    fn values(&self) -> impl Iterator<Item = f64> {
        self.points.iter().filter_map(|(_, value)| *value)
    }
}

impl Chart {
    /// The line, and the area under it. Both break where nothing was measured.
    fn paths(&self, series: &Series, top: f64) -> (String, String) {
        let [from, until] = self.period;
        let x = |at: Timestamp| {
            WIDTH * at.since(from).as_secs_f64() / until.since(from).as_secs_f64().max(1.0)
        };
        let mut line = String::new();
        let mut area = String::new();
        for run in series.points.split(|(_, value)| value.is_none()) {
            let (Some((first, _)), Some((last, _))) = (run.first(), run.last()) else { continue };
            let points: String = run
                .iter()
                .map(|(at, value)| {
                    format!(
                        "{:.0} {:.0} ",
                        x(*at),
                        HEIGHT * (1.0 - value.unwrap_or_default() / top)
                    )
                })
                .collect();
            line += &format!("M{points}h0");
            area += &format!("M{points}{:.0} {HEIGHT} {:.0} {HEIGHT}z", x(*last), x(*first));
        }
        (line, area)
    }
}

impl Render for Chart {
    fn render(&self) -> Markup {
        let top = self.series.iter().flat_map(Series::values).fold(0.0, f64::max);
        let top = if top > 0.0 { top } else { 1.0 };
        let latest = |series: &Series| {
            series
                .points
                .last()
                .and_then(|(_, value)| *value)
                .map_or("not measured".to_owned(), self.unit)
        };
        html! {
            figure.chart {
                figcaption {
                    strong { (self.title) }
                    @for series in &self.series {
                        span.key.(series.stroke.class()) { (series.label) " " b { (latest(series)) } }
                    }
                }
                div.scale aria-hidden="true" { @for part in [1.0, 0.5, 0.0] { span { ((self.unit)(top * part)) } } }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img"
                    aria-label={ (self.title) ", from " (self.times[0]) " to " (self.times[2]) } {
                    path.grid d={ "M0 0H" (WIDTH) "M0 " (HEIGHT / 2.0) "H" (WIDTH) "M0 " (HEIGHT) "H" (WIDTH) } {}
                    @for series in self.series.iter().rev() {
                        @let (line, area) = self.paths(series, top);
                        @if series.stroke != Stroke::Limit { path.area.(series.stroke.class()) d=(area) {} }
                        path.line.(series.stroke.class()) d=(line) {}
                    }
                }
                div.times aria-hidden="true" { @for time in &self.times { span { (time) } } }
            }
        }
    }
}

#[test]
fn what_was_not_measured_is_a_gap_and_not_zero() {
    let at = |seconds: i64| Timestamp::from_millis(seconds * 1000);
    let values = [Some(4.0), Some(2.0), None, Some(0.0), Some(1.0)];
    let points = (0..).map(at).zip(values).collect();
    let series = Series { label: "", stroke: Stroke::Used, points };
    let period = [at(0), at(4)];
    let times = back_from_now(Seconds(4));
    let chart = Chart { title: "", period, times, unit: super::parts::amount, series: Vec::new() };
    assert_eq!(chart.paths(&series, 4.0).0, "M0 0 250 100 h0M750 200 1000 150 h0");
}
