//! A page of Prometheus metrics, built anew for each scrape.

use std::collections::BTreeMap;

use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;

pub type Labels<'a> = [(&'a str, String)];

#[derive(Default)]
pub struct Page(BTreeMap<&'static str, MetricFamily>);

impl Page {
    /// Adds one sample: a counter if the name ends in `_total`, and otherwise a gauge.
    ///
    /// A missing value is left out, so that it is never mistaken for 0.
    pub fn add(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &Labels<'_>,
        value: impl Into<Option<f64>>,
    ) {
        let Some(value) = value.into() else { return };
        let pairs = labels.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value(value.clone());
            pair
        });
        let mut metric = Metric::from_label(pairs.collect());
        let kind = if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            MetricType::COUNTER
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            MetricType::GAUGE
        };
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_owned());
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }

    pub fn into_text(self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0.into_values().collect::<Vec<_>>())
    }
}
