//! Line charts of amounts over time, as SVG. The labels are HTML, so that they keep their size at
//! any width.

use maud::{Markup, Render, html};
use remuda_common::base::{time::Timestamp, units::Seconds};

use super::format::roughly;

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 200.0;

/// How a series is drawn. Each style has its own kind of line as well as its own colour.
#[derive(Clone, Copy, PartialEq)]
pub enum LineStyle {
    /// A solid line over a dark area.
    Used,
    /// A dotted line over a light area.
    Held,
    /// A dashed line.
    Limit,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub time: Timestamp,
    /// `None` if nothing was measured.
    pub value: Option<f64>,
}

pub struct Series {
    pub label: &'static str,
    pub style: LineStyle,
    pub points: Vec<Point>,
}

pub struct Chart {
    pub title: &'static str,
    pub start: Timestamp,
    pub end: Timestamp,
    /// The labels of the time axis: its start, its middle and its end.
    pub time_labels: [String; 3],
    pub format_value: fn(f64) -> String,
    pub series: Vec<Series>,
}

/// The SVG path data of one series.
#[derive(Default)]
struct Paths {
    line: String,
    /// The area under the line.
    area: String,
}

/// The labels of a time axis that covers `span` and ends now.
pub fn labels_ending_now(span: Seconds) -> [String; 3] {
    [
        format!("{} ago", roughly(span)),
        format!("{} ago", roughly(Seconds(span.0 / 2))),
        "now".to_owned(),
    ]
}

impl LineStyle {
    fn class(self) -> &'static str {
        match self {
            Self::Used => "used",
            Self::Held => "held",
            Self::Limit => "limit",
        }
    }
}

impl Chart {
    fn x(&self, time: Timestamp) -> f64 {
        let span = self.end.since(self.start).as_secs_f64().max(1.0);
        WIDTH * time.since(self.start).as_secs_f64() / span
    }

    /// The value at the top of the chart.
    fn max_value(&self) -> f64 {
        let points = self.series.iter().flat_map(|series| &series.points);
        let max = points.filter_map(|point| point.value).fold(0.0, f64::max);
        if max > 0.0 { max } else { 1.0 }
    }

    /// Both paths have a gap wherever nothing was measured.
    fn paths(&self, series: &Series, max_value: f64) -> Paths {
        let mut paths = Paths::default();
        for segment in series.points.split(|point| point.value.is_none()) {
            let (Some(first), Some(last)) = (segment.first(), segment.last()) else { continue };
            let mut coordinates = String::new();
            for point in segment {
                let y = HEIGHT * (1.0 - point.value.unwrap_or_default() / max_value);
                coordinates += &format!("{:.0} {y:.0} ", self.x(point.time));
            }
            let left = self.x(first.time);
            let right = self.x(last.time);
            // `h0` draws a segment of one point as a dot.
            paths.line += &format!("M{coordinates}h0");
            paths.area += &format!("M{coordinates}{right:.0} {HEIGHT} {left:.0} {HEIGHT}z");
        }
        paths
    }

    fn latest_value(&self, series: &Series) -> String {
        match series.points.last().and_then(|point| point.value) {
            Some(value) => (self.format_value)(value),
            None => "not measured".to_owned(),
        }
    }
}

impl Render for Chart {
    fn render(&self) -> Markup {
        let max_value = self.max_value();
        let [start_label, _, end_label] = &self.time_labels;
        html! {
            figure.chart {
                figcaption {
                    strong { (self.title) }
                    @for series in &self.series {
                        span.key.(series.style.class()) { (series.label) " " b { (self.latest_value(series)) } }
                    }
                }
                div.scale aria-hidden="true" {
                    @for fraction in [1.0, 0.5, 0.0] { span { ((self.format_value)(max_value * fraction)) } }
                }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img"
                    aria-label={ (self.title) ", from " (start_label) " to " (end_label) } {
                    path.grid d={ "M0 0H" (WIDTH) "M0 " (HEIGHT / 2.0) "H" (WIDTH) "M0 " (HEIGHT) "H" (WIDTH) } {}
                    @for series in self.series.iter().rev() {
                        @let paths = self.paths(series, max_value);
                        @if series.style != LineStyle::Limit { path.area.(series.style.class()) d=(paths.area) {} }
                        path.line.(series.style.class()) d=(paths.line) {}
                    }
                }
                div.times aria-hidden="true" { @for label in &self.time_labels { span { (label) } } }
            }
        }
    }
}

#[test]
fn what_was_not_measured_is_a_gap_and_not_zero() {
    let at = |seconds: i64| Timestamp::from_millis(seconds * 1000);
    let values = [Some(4.0), Some(2.0), None, Some(0.0), Some(1.0)];
    let points = (0..).zip(values).map(|(second, value)| Point { time: at(second), value });
    let series = Series { label: "", style: LineStyle::Used, points: points.collect() };
    let chart = Chart {
        title: "",
        start: at(0),
        end: at(4),
        time_labels: labels_ending_now(Seconds(4)),
        format_value: super::format::amount,
        series: Vec::new(),
    };
    assert_eq!(chart.paths(&series, 4.0).line, "M0 0 250 100 h0M750 200 1000 150 h0");
}
