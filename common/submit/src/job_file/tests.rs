use remuda_common::{
    base::{
        time::{TimeZone, Timestamp},
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::spec::{JobSpec, Locality, Mount, RoleSpec},
};

use super::*;
use crate::builder::SubmitContext;

const CLEAN: &str = "\
name: resnet
image: pytorch/pytorch:2.5.1
command: [python, train.py, --lr, 1e-3]
env: {EPOCHS: 090, RESUME: null}
gpus: h100:2
cpus: 4
memory: 16G
time: 12h
grace: 5m
mounts: [../data:/data:ro]
workdir: ~/run
output: out.log
";

fn job(bytes: impl AsRef<[u8]>) -> Result<JobSpec, UserError> {
    let here = SubmitContext {
        folder: "/home/u/work".into(),
        home: Some("/home/u".into()),
        now: Timestamp::from_millis(0),
        zone: TimeZone::fixed(jiff::tz::offset(2)),
    };
    let mut builder = JobBuilder::new(here);
    read(bytes.as_ref(), &mut builder)?;
    builder.finish()
}

#[test]
fn every_key_reaches_the_job() {
    let role = RoleSpec {
        image: Some("pytorch/pytorch:2.5.1".into()),
        command: ["python", "train.py", "--lr", "1e-3"].map(String::from).into(),
        env: [("EPOCHS", "090"), ("RESUME", "null")].map(|(k, v)| (k.into(), v.into())).into(),
        gpus: Gpus::whole(2),
        gpu_model: Some("h100".into()),
        cpus: Some(Cpus::whole(4)),
        memory: Some(Bytes::gib(16)),
        mounts: vec![Mount {
            source: "/home/u/data".into(),
            target: "/data".into(),
            read_only: true,
        }],
        workdir: Some("/home/u/run".into()),
        ..RoleSpec::default()
    };
    let expected = JobSpec {
        name: "resnet".into(),
        time_limit: Some(Seconds(43_200)),
        grace: Seconds(300),
        output: Some("/home/u/work/out.log".into()),
        roles: vec![role],
        ..JobSpec::default()
    };
    assert_eq!(job(CLEAN), Ok(expected));
}

#[test]
fn a_file_as_people_save_it_means_the_same() {
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [Vec<u8>; 9] = [
        utf16,
        format!("\u{feff}{CLEAN}").into(),
        CLEAN.replace('\n', "\r\n").into(),
        CLEAN.replace('\n', "  # why\n\n").into(),
        format!("# title\n---\n{CLEAN}...\n").into(),
        CLEAN.replace("16G", "16 GiB").replace("cpus: 4", "cpus: '4'").into(),
        CLEAN.replace("16G", "\"16gb\"").replace("cpus: 4", "cpus: 4.0").into(),
        CLEAN.replace("gpus: h100", "GPUs: H100").replace("name:", "Name:").into(),
        CLEAN.replace("{EPOCHS: 090, RESUME: null}", "\n  - EPOCHS=090\n  - RESUME=null").into(),
    ];
    for bytes in saved {
        assert_eq!(job(&bytes), job(CLEAN), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn json_is_a_job_file() {
    let json = "{\n\t\"command\":[\"true\"],\n\t\"gpus\":1,\n\t\"image\":null\n}";
    assert_eq!(job(json).unwrap(), job("command: [true]\ngpus: 1").unwrap());
    assert_eq!(job(r#"{"command": ["\ud83d\ude80"]}"#).unwrap().roles[0].command, ["🚀"]);
}

#[test]
fn json_with_an_emoji_keeps_its_numbers_order_and_places() {
    let json = r#"{"command": ["\ud83d\ude80", 1e-3, 1.10], "roles": {"z": null, "a": null}}"#;
    let spec = job(json).unwrap();
    assert_eq!(spec.roles[0].command, ["🚀", "1e-3", "1.10"]);
    assert_eq!(spec.roles[0].name.as_str(), "z");

    let error = job("{\"name\": \"\\ud83d\\ude80\",\n  \"name\": 1}").unwrap_err();
    assert_eq!(error.message, "line 2, column 3: `name` is given twice");
}

#[test]
fn a_variable_with_no_value_is_empty() {
    assert_eq!(job("command: a\nenv:\n  A:\n").unwrap().roles[0].env["A"], "");
}

#[test]
fn a_role_overrides_the_top_wherever_it_stands() {
    let spec = job("roles:\n  worker: {gpus: 2, command: python a.py}\ngpus: 1\ncpus: 3").unwrap();
    let role = &spec.roles[0];
    assert_eq!(
        (role.name.as_str(), role.gpus, role.cpus),
        ("worker", Gpus::whole(2), Some(Cpus::whole(3)))
    );
    assert_eq!(role.command, ["/bin/sh", "-c", "python a.py"]);
    assert_eq!(spec.name, "a.py");
}

#[test]
fn an_error_has_its_place_and_a_suggestion() {
    for (line, message, hint) in [
        ("memroy: 1G", "line 2, column 1: unknown key `memroy`", "did you mean `memory`?"),
        ("volumes: []", "line 2, column 1: unknown key `volumes`", "did you mean `mounts`?"),
        ("memory: 16", "line 2, column 9: the size `16` has no unit", "`16G`"),
        ("time: 24:00:00", "line 2, column 7: the duration `24:00:00` has no unit", "`1d`"),
        ("time: '24:00:00'", "line 2, column 7: the duration `24:00:00` has no unit", "`1d`"),
        ("gpus: -1", "line 2, column 7: `-1` is negative", "such as `2`"),
        ("gpus: 1.5", "line 2, column 7: 1.5 is neither a whole number", "such as `2`"),
        ("gpus: 99999", "line 2, column 7: 99999 is too large", "from 0 to 1024"),
        ("cpus: 0", "line 2, column 7: 0 is too small", "from 0.01"),
        ("time: 9999w", "line 2, column 7: 69993d is too large", "to 3650d"),
        ("env:\n\tA: b", "line 3, column 2: not valid YAML", "not tabs"),
        ("Command: b", "line 2, column 1: `command` is given twice", "keep one"),
        ("env: {NVIDIA_VISIBLE_DEVICES: all}", "line 2, column 7: a job cannot set", "--gpus"),
        ("image: ../../containers/x", "line 2, column 8: `../../containers/x` is not", "NAME"),
        ("---\ncommand: b", "line 2, column 1: a second document", "one job"),
        ("nodes: 8..2", "line 2, column 8: the range `8..2` runs backwards", "`2..8`"),
        ("nodes: 2\nreplicas: 2", "line 3, column 1: `nodes` and `replicas` both", "keep `nodes`"),
        ("gpus: 0.0001", "line 2, column 7: `0.0001` is less than a thousandth", "`0.25`"),
        ("deadline: 05/06/2031", "line 2, column 11: `05/06/2031` is neither", "the year first"),
        ("labels: [ssd]", "line 2, column 10: `ssd=` is not a label", "KEY=VALUE"),
        ("priority: high", "line 2, column 11: `high` does not", "higher goes first"),
    ] {
        let error = job(format!("command: a\n{line}\n")).unwrap_err();
        assert!(error.message.starts_with(message), "{line}: {error}");
        assert!(error.hint.as_ref().unwrap().contains(hint), "{line}: {error}");
    }
}

#[test]
fn files_past_the_limits_are_refused() {
    let mut laughs = "env:\n  a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        laughs += &format!("  a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(8));
    }
    for (bytes, message) in [
        (laughs.into_bytes(), "passes 50000 values"),
        (format!("command: {}{}", "[".repeat(99), "]".repeat(99)).into(), "nested more than 16"),
        (format!("{}{}", "[".repeat(99_999), "]".repeat(99_999)).into(), "nested more than 16"),
        (format!("[{}1]", "1,".repeat(50_000)).into(), "passes 50000 values"),
        (vec![b'#'; (1 << 20) + 1], "at most 1 MiB"),
        (b"command: a\nname: caf\xe9".to_vec(), "line 2: this is not UTF-8"),
        (b"# nothing".to_vec(), "empty"),
    ] {
        let error = job(bytes).unwrap_err();
        assert!(error.message.contains(message), "{error}");
    }
}

#[test]
fn a_gang_has_roles_that_each_start_from_the_top() {
    let spec = job("priority: -3\nlocality: Spread\ncommand: [a]\nlabels: {net: ib}\nroles:
  ps: {replicas: 2, gpus: 0.1666, hosts: 'n[1-2]', labels: [ssd=yes]}
  worker: {nodes: 2..8, gpu-memory: 10G, exclude: [n1, n3]}")
    .unwrap();
    assert_eq!((spec.priority, spec.locality), (-3, Locality::Spread));
    let names = |list: &str| list.split(' ').map(|name| name.parse().unwrap()).collect();
    let top = RoleSpec {
        command: vec!["a".into()],
        labels: [("net".into(), "ib".into())].into(),
        ..RoleSpec::default()
    };
    let mut ps = RoleSpec {
        name: "ps".parse().unwrap(),
        replicas: 2,
        gpus: Gpus(166),
        hosts: names("n1 n2"),
        ..top.clone()
    };
    ps.labels.insert("ssd".into(), "yes".into());
    let worker = RoleSpec {
        name: "worker".parse().unwrap(),
        replicas: 2,
        max_replicas: Some(8),
        one_per_node: true,
        gpu_memory: Some(Bytes::gib(10)),
        exclude: names("n1 n3"),
        ..top
    };
    assert_eq!(spec.roles, [ps, worker]);
}

#[test]
fn a_deadline_is_a_duration_or_a_local_time() {
    for typed in
        ["36h", "+1d12h", "1970-01-02T12:00:00Z", "1970-01-02 14:00", "1970/01/02 14:00:00"]
    {
        let deadline = job(format!("command: a\ndeadline: {typed}")).unwrap().deadline;
        assert_eq!(deadline, Some(Timestamp::from_millis(36 * 3_600_000)), "{typed}");
    }
}

#[test]
fn files_are_read_as_maps_or_as_one_line_each() {
    let sum = "ab".repeat(32);
    let long = job(format!(
        "command: run\nworkspace: {{Ref: main, git: 'https://example.org/r.git'}}\noutputs: [/workspace/model/]\ninputs:
        - {{upload: data.csv}}
        - {{url: 'https://example.org/a,b.tgz', sha256: {sum}, unpack: yes, to: set}}
        - {{job: 41, to: prepared}}"
    ));
    let short = job(format!(
        "command: run\nworkspace: {{git: 'https://example.org/r.git', ref: main}}\noutputs: ./model\ninputs:
        - data.csv
        - https://example.org/a,b.tgz,to=set,sha256=SHA256:{sum},unpack
        - job:41,to=prepared"
    ));
    assert_eq!(long, short);
    let inputs = long.unwrap().files.inputs;
    assert_eq!(
        Vec::from_iter(inputs.iter().map(|input| input.to.to_string())),
        ["data.csv", "set", "prepared"]
    );
}

#[test]
fn what_leads_outside_or_looks_like_an_option_is_refused() {
    for (line, says) in [
        ("outputs: [../model]", "leads outside"),
        ("outputs: /etc", "leads outside"),
        ("inputs: [{upload: a, to: ../a}]", "leads outside"),
        ("inputs: [a/x, b/x]", "the same name"),
        ("inputs: ['file:///etc/passwd']", "not a web address"),
        ("workspace: {git: '--upload-pack=x'}", "looks like an option"),
        ("workspace: {git: 'ssh://-oProxyCommand=x/y'}", "looks like an option"),
        ("workspace: {git: 'ext::sh -c x'}", "not a git URL"),
        ("workspace: {git: 'git@example.org:r', ref: '--output=x'}", "looks like an option"),
        ("workspace: {upload: ., ref: main}", "only for a workspace from git"),
        ("workspace: .", "either uploaded or from git"),
        ("after_ok: ''", "this is empty"),
        ("speculate: yes", "only an array"),
    ] {
        let message = job(format!("command: run\n{line}")).unwrap_err().message;
        assert!(message.contains(says), "{line}: {message}");
    }
}
