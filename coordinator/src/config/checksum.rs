//! The checksum by which heads compare their settings.
//!
//! Heads of different releases send it to each other during an upgrade, so the text that is summed
//! is a fixed format. It is spelled out here, and does not follow the names of Rust types or fields.

use remuda_common::base::units::{Bytes, Seconds};

use super::Config;

fn seconds(value: Seconds) -> String {
    format!("Span({})", value.0)
}

fn bytes(value: Bytes) -> String {
    format!("Bytes({})", value.0)
}

impl Config {
    /// A checksum of the settings that should be the same on every head.
    pub(crate) fn shared_settings(&self) -> u32 {
        crc32fast::hash(self.shared_settings_text().as_bytes())
    }

    fn shared_settings_text(&self) -> String {
        let Self { shared, homes, login_hosts, ports, limits, store, .. } = self;
        let limits = [
            format!("suspect_after: {}", seconds(limits.suspect_after)),
            format!("lost_after: {}", seconds(limits.lost_after)),
            format!("most_silent_percent: {}", limits.most_silent_percent),
            format!("lease: {}", seconds(limits.lease)),
            format!("snapshot_every: {}", bytes(limits.snapshot_every)),
            format!("log_store: {}", bytes(limits.log_store)),
            format!("least_free_disk: {}", bytes(limits.least_free_disk)),
            format!("certificate_life: {}", seconds(limits.certificate_life)),
            format!("credential_life: {}", seconds(limits.credential_life)),
            format!("requests_per_second: {}", limits.requests_per_second),
        ];
        let store = [
            format!("{:?}", store.folder),
            format!("{:?}", store.s3.as_ref().map(|s3| (&s3.bucket, s3.endpoint.to_string()))),
            bytes(store.size),
            bytes(store.quota),
            seconds(store.retention),
            bytes(store.largest_checkpoint),
        ];
        let limits = limits.join(", ");
        let store = store.join(", ");
        format!(
            "({shared:?}, {homes}, {login_hosts:?}, {ports:?}, Limits {{ {limits} }}, ({store}))"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summed_text_keeps_its_format() {
        let file = "state_dir = '/'\nnats = ''\nshared = ['/data']\nports = [2000, 9000]\n\
                    [limits]\nsuspect_after = '6s'\nlost_after = '12s'\nmost_silent_percent = 25";
        let config: Config = toml::from_str(file).unwrap();
        assert_eq!(
            config.shared_settings_text(),
            "([\"/data\"], true, [], Some([2000, 9000]), Limits { suspect_after: Span(6), \
             lost_after: Span(12), most_silent_percent: 25, lease: Span(3), \
             snapshot_every: Bytes(8388608), log_store: Bytes(8589934592), \
             least_free_disk: Bytes(67108864), certificate_life: Span(7776000), \
             credential_life: Span(2592000), requests_per_second: 500 }, \
             (None, None, Bytes(214748364800), Bytes(53687091200), Span(2592000), Bytes(8589934592)))"
        );
    }
}
