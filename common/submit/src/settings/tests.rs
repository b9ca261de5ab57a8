use remuda_common::{
    base::time::{TimeZone, Timestamp},
    job::spec::{JobSpec, RoleSpec},
};

use super::{Key, Scope, Setting, all, files};
use crate::{
    builder::{JobBuilder, SubmitContext},
    job_file,
};

/// A value other than the default for each setting, written as the setting shows it.
const SAMPLES: &[(&str, &str)] = &[
    ("command", "python train.py"),
    ("name", "resnet"),
    ("image", "python:3"),
    ("entrypoint", "/bin/env"),
    ("env", "A=b"),
    ("workdir", "/data"),
    ("mounts", "/data:/in:ro"),
    ("output", "/data/%j.out"),
    ("ports", "8888"),
    ("network", "host"),
    ("trace", "yes"),
    ("gpus", "h100:2"),
    ("gpu_memory", "20GiB"),
    ("cpus", "0.5"),
    ("memory", "auto"),
    ("scratch", "200GiB"),
    ("exclusive", "yes"),
    ("replicas", "2..4"),
    ("nodes", "3"),
    ("array", "0-9%2"),
    ("locality", "spread"),
    ("labels", "net=ib"),
    ("constraint", "a100|h100&nvlink"),
    ("hosts", "a,b"),
    ("exclude", "c"),
    ("cuda", "12.8"),
    ("auxiliary", "yes"),
    ("after", "prepare"),
    ("lead", "worker"),
    ("class", "vision"),
    ("time", "1h30m"),
    ("pool", "fast"),
    ("booking", "7"),
    ("priority", "-3"),
    ("deadline", "2031-05-17T09:00:00Z"),
    ("opportunistic", "yes"),
    ("no_preempt", "yes"),
    ("signal", "USR1"),
    ("grace", "5m"),
    ("upload", "/code"),
    ("git", "https://example.org/code"),
    ("ref", "v1"),
    ("git_secret", "TOKEN"),
    ("inputs", "https://example.org/data.csv"),
    ("outputs", "model"),
    ("checkpoint", "ckpt"),
    ("secrets", "A, B"),
    ("after_ok", "1, 2"),
    ("after_any", "3"),
    ("after_failed", "4"),
    ("retries", "2"),
    ("retry_delay", "1m"),
    ("requeue", "false"),
    ("on_node_loss", "wait"),
    ("keep_going", "yes"),
    ("speculate", "yes"),
    ("webhook", "https://example.org/hook"),
];

const REPOSITORY: &str = "https://example.org/other";

fn sample_for(setting: &Setting) -> &'static str {
    let sample = SAMPLES.iter().find(|(name, _)| *name == setting.name);
    sample.unwrap_or_else(|| panic!("add a sample value for `{}`", setting.name)).1
}

fn empty_builder() -> JobBuilder {
    JobBuilder::new(SubmitContext {
        folder: "/home/ann".into(),
        home: None,
        now: Timestamp::from_millis(0),
        zone: TimeZone::UTC,
    })
}

fn needs_a_repository(setting: &Setting) -> bool {
    matches!(setting.key, Key::InWorkspace("ref" | "secret"))
}

/// A job with only this setting's sample, given as a flag gives it.
fn with_sample(setting: &Setting) -> JobBuilder {
    let mut builder = empty_builder();
    if needs_a_repository(setting) {
        files::GIT.set(&mut builder, REPOSITORY).unwrap();
    }
    setting.override_with(&mut builder, sample_for(setting)).unwrap();
    builder
}

fn shown(setting: &Setting, builder: &JobBuilder) -> String {
    match &setting.scope {
        Scope::Job(accessor) => (accessor.show)(&builder.job),
        Scope::Role(accessor) | Scope::RoleSize(accessor) => (accessor.show)(&builder.role),
    }
}

#[test]
fn every_setting_shows_what_was_set_and_resets_to_the_default() {
    assert_eq!(all().count(), SAMPLES.len());
    for setting in all() {
        assert_eq!(shown(setting, &empty_builder()), "", "{}", setting.name);
        let mut builder = with_sample(setting);
        assert_eq!(shown(setting, &builder), sample_for(setting), "{}", setting.name);

        match &setting.scope {
            Scope::Job(accessor) => (accessor.reset)(&mut builder.job),
            Scope::Role(accessor) | Scope::RoleSize(accessor) => {
                (accessor.reset)(&mut builder.role)
            }
        }
        assert_eq!(builder.job, JobSpec::default(), "{}", setting.name);
        assert_eq!(builder.role, RoleSpec::default(), "{}", setting.name);
    }
}

#[test]
fn every_setting_means_the_same_in_a_job_file() {
    for setting in all() {
        let sample = sample_for(setting);
        let file = match setting.key {
            Key::InWorkspace(key) if needs_a_repository(setting) => {
                format!("workspace: {{{key}: '{sample}', git: '{REPOSITORY}'}}")
            }
            Key::InWorkspace(key) => format!("workspace: {{{key}: '{sample}'}}"),
            Key::Variables => format!("{}: ['{sample}']", setting.name),
            _ => format!("{}: '{sample}'", setting.name),
        };
        let mut from_file = empty_builder();
        job_file::read(file.as_bytes(), &mut from_file).unwrap();
        let from_flag = with_sample(setting);
        assert_eq!(from_file.job, from_flag.job, "{file}");
        assert_eq!(from_file.role, from_flag.role, "{file}");
    }
}

#[test]
fn the_manual_lists_every_flag_and_key() {
    let page = include_str!("../../../../docs/reference/job-settings.md");
    // A name may stand alone in backticks, or be followed by its value.
    let is_listed =
        |name: &str| ["`", " ", ": "].iter().any(|end| page.contains(&format!("`{name}{end}")));
    for setting in all() {
        if let Some(flag) = setting.flag.get() {
            assert!(is_listed(&format!("--{}", flag.long)), "--{}", flag.long);
        }
        match setting.key {
            Key::InWorkspace(key) => assert!(page.contains(&format!("{key}: ")), "{key}"),
            _ => assert!(is_listed(setting.name), "{}", setting.name),
        }
    }
}
