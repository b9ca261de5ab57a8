//! Draws the SVG report: utilisation and queue length over time, and how long jobs waited.

use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};
use remuda_common::base::error::excerpt;

use crate::{
    replay::record::Replay,
    report::series::{POINTS, Panel, panels},
    traces::model::Trace,
};

// All sizes are in pixels.
const WIDTH: u32 = 960;
const LEFT_MARGIN: i32 = 70;
const TITLE_HEIGHT: u32 = 50;
const PANEL_HEIGHT: u32 = 240;
const LEGEND_COLUMNS: usize = 4;
const LEGEND_COLUMN_WIDTH: i32 = 215;
const LEGEND_ROW_HEIGHT: u32 = 20;
const LABEL_FONT: (&str, u32) = ("sans-serif", 15);

/// The x axis runs from 0 to this. It has whole numbers, so that a tick can be looked up exactly.
const X_STEPS: i32 = 10_000;
const MAX_NAME_LENGTH: usize = 100;
/// The Okabe-Ito palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x55, 0x55, 0x55),
];
const GRID_COLOUR: RGBColor = RGBColor(0xdd, 0xdd, 0xdd);

pub type ChartError = DrawingAreaErrorKind<std::io::Error>;
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Draws an SVG document that compares named replays of the same trace.
pub fn chart(
    title: &str,
    trace: &Trace,
    named_replays: &[(String, Replay)],
) -> Result<String, ChartError> {
    let replays: Vec<&Replay> = named_replays.iter().map(|(_, replay)| replay).collect();
    let panels = panels(trace, &replays);
    let legend_height = replays.len().div_ceil(LEGEND_COLUMNS) as u32 * LEGEND_ROW_HEIGHT;
    let height = TITLE_HEIGHT + legend_height + panels.len() as u32 * PANEL_HEIGHT;

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        let (title_area, rest) = page.split_vertically(TITLE_HEIGHT);
        let (legend_area, rest) = rest.split_vertically(legend_height);
        draw_heading(&title_area, &excerpt(title, MAX_NAME_LENGTH), 22)?;
        for (index, (name, _)) in named_replays.iter().enumerate() {
            draw_legend_entry(&legend_area, index, name)?;
        }
        for (panel, area) in panels.iter().zip(rest.split_evenly((panels.len(), 1))) {
            draw_panel(&area, panel)?;
        }
        page.present()?;
    }
    Ok(svg)
}

fn colour_of(replay_index: usize) -> RGBColor {
    COLOURS[replay_index % COLOURS.len()]
}

fn draw_heading(area: &Area<'_>, text: &str, size: u32) -> Result<(), ChartError> {
    let style = TextStyle::from(("sans-serif", size, FontStyle::Bold));
    area.draw_text(text, &style, (LEFT_MARGIN, 14))
}

fn draw_legend_entry(area: &Area<'_>, index: usize, name: &str) -> Result<(), ChartError> {
    let x = LEFT_MARGIN + (index % LEGEND_COLUMNS) as i32 * LEGEND_COLUMN_WIDTH;
    let y = (index / LEGEND_COLUMNS) as i32 * LEGEND_ROW_HEIGHT as i32 + 8;
    area.draw(&Rectangle::new([(x, y - 2), (x + 24, y + 1)], colour_of(index).filled()))?;
    let style = TextStyle::from(LABEL_FONT).pos(Pos::new(HPos::Left, VPos::Center));
    area.draw_text(&excerpt(name, MAX_NAME_LENGTH), &style, (x + 30, y))
}

fn draw_panel(area: &Area<'_>, panel: &Panel) -> Result<(), ChartError> {
    draw_heading(area, panel.title, 17)?;
    let x_at = |position: f64| (position * f64::from(X_STEPS)).round() as i32;
    let x_ticks = panel.x_ticks.iter().map(|tick| x_at(tick.position)).collect();
    let mut chart = ChartBuilder::on(area)
        .margin_top(40)
        .margin_right(30)
        .y_label_area_size(LEFT_MARGIN)
        .x_label_area_size(30)
        .build_cartesian_2d((0..X_STEPS).with_key_points(x_ticks), 0.0..panel.y_max)?;

    let x_label = |x: &i32| {
        let tick = panel.x_ticks.iter().find(|tick| x_at(tick.position) == *x);
        tick.map(|tick| tick.label.to_string()).unwrap_or_default()
    };
    chart
        .configure_mesh()
        .disable_x_mesh()
        .axis_style(TRANSPARENT)
        .light_line_style(TRANSPARENT)
        .bold_line_style(GRID_COLOUR)
        .label_style(LABEL_FONT)
        .x_label_formatter(&x_label)
        .y_labels(6)
        .y_label_formatter(&|y| format!("{y:.0}{}", panel.y_unit))
        .draw()?;

    for (index, values) in panel.lines.iter().enumerate() {
        let xs = (0..POINTS).map(|point| x_at(point as f64 / (POINTS - 1) as f64));
        let points = xs.zip(values.iter().copied());
        chart.draw_series(LineSeries::new(points, colour_of(index).stroke_width(2)))?;
    }
    Ok(())
}
