use super::{ClassPolicy, Order, Policy, Selector};
use crate::{
    base::units::{Bytes, Gpus, Seconds},
    node::inventory::Labels,
};

const TEAMS: &str = r#"
order = "first-come"
allotment.gpus = 8

[pools.big]
nodes = ["gpu[01-02,05]", "dgx-*-?"]
labels = { tier = "fast" }
quantum = "1536M"
parent = "default"

[classes.vision]
users = ["ann", "b.o"]
weight = 200
max_time = "2d"
quota = { gpus = 16, memory = "1T" }

[classes.serving]
policy = "fixed-share"
allotment.gpus = 2

[users."b.o"]
allotment.gpus = 0
"#;

fn read(text: &str) -> Policy {
    Policy::read(text).unwrap().0
}

#[test]
fn a_shown_policy_has_every_default_and_parses_back_to_itself() {
    let shipped = [
        include_str!("../../../deploy/policies/lab.toml"),
        include_str!("../../../deploy/policies/company.toml"),
    ];
    for policy in [TEAMS, ""].into_iter().chain(shipped).map(read) {
        assert_eq!(read(&policy.to_toml()), policy);
    }
    assert_eq!(read(""), Policy::default());
    let shown = read(TEAMS).to_json();
    assert_eq!(shown["classes"]["serving"]["brakes"]["fudge"], "1m");
    assert_eq!(shown["pools"]["big"]["quantum"], "1536MiB");
}

#[test]
fn other_spellings_are_the_same_policy() {
    let typed = TEAMS
        .replace("first-come", "First Come")
        .replace("max_time", "Max-Time")
        .replace("[classes.", "[Classes.")
        .replace("200", "\"200\"")
        .replace("16", "16.0")
        .replace(r#"["ann", "b.o"]"#, "'ann, b.o'")
        .replace(r#"{ tier = "fast" }"#, "['tier=fast']")
        .replace('\n', "\r\n");
    assert_eq!(read(&typed), read(TEAMS));
}

#[test]
fn an_invalid_policy_is_refused_with_a_line_number() {
    for (from, to, expected) in [
        (
            "weight = 200",
            "wieght = 200",
            "line 13: unknown key `wieght`\nhint: did you mean `weight`?",
        ),
        (
            "weight = 200",
            "weight = 0",
            "line 13: classes.vision.weight: it is 0, and must be from 1",
        ),
        ("weight = 200", "weight = -1", "line 13: classes.vision.weight: `-1` is negative"),
        ("weight = 200", "weight = [1]", "line 13: classes.vision.weight: expected one value"),
        (
            "weight = 200",
            "weight = 1\nWeight = 2",
            "line 14: `classes.vision.weight` is given twice",
        ),
        ("weight = 200", "pool = 'bog'", "line 13: classes.vision.pool: unknown pool `bog`"),
        ("weight = 200", "default_time = '3d'", "line 13: classes.vision.default_time: it is 3d"),
        ("\"2d\"", "2d", "line 14: "),
        ("\"1T\"", "64", "line 15: classes.vision.quota.memory: the size `64` has no unit"),
        ("[classes.serving]", "[[classes.serving]]", "line 17: `classes.serving` is a table"),
        (
            "\"default\"",
            "'low'\n[pools.low]\nparent = 'big'",
            "line 9: pools.big.parent: the pools form a cycle: big > low > big",
        ),
        (
            "\"default\"",
            "''\n[pools.low]\nnodes = 'gpu05'",
            "line 11: pools.low.nodes: gpu05 is in two pools, big and low",
        ),
        (
            "\"default\"",
            "''\n[pools.low]\nnodes = 'dgx-a-1'",
            "line 11: pools.low.nodes: dgx-a-1 is in two pools",
        ),
        (
            "\"default\"",
            "''\n[pools.low]\nlabels.tier = 'fast'",
            "line 11: pools.low.labels: a node with these labels is in two",
        ),
    ] {
        let error = Policy::read(&TEAMS.replace(from, to)).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn every_key_that_is_shown_can_be_set() {
    let teams = read(TEAMS);
    let mut table = String::new();
    let mut built = read("[pools.big]\n[classes.vision]\n[classes.serving]");
    for line in teams.to_toml().lines().filter(|line| !line.is_empty()) {
        match line.split_once(" = ") {
            Some((key, value)) => built.set(&format!("{table}{key}"), value).unwrap(),
            None => table = format!("{}.", line.trim_matches(['[', ']'])),
        }
    }
    assert_eq!(built, teams);

    built.set("classes.vision.max_time", "90m").unwrap();
    built.set("order", "priority").unwrap();
    assert_eq!(built.order, Order::Priority);
    assert_eq!(built.classes[&"vision".parse().unwrap()].max_time, Some(Seconds(5400)));
    assert_eq!(
        built.changes_from(&teams),
        [r#"classes.vision.max_time: "2d" -> "1h30m""#, r#"order: "first-come" -> "priority""#]
    );
    assert!(
        built
            .set("classes.vison.weight", "1")
            .unwrap_err()
            .to_string()
            .contains("did you mean `vision`")
    );
}

#[test]
fn allotments_apply_in_the_order_user_class_cluster() {
    let policy = read(TEAMS);
    let gpus = |user: &str, class: &str| {
        policy.allotment_of(&user.parse().unwrap(), &policy.classes[&class.parse().unwrap()]).gpus
    };
    assert_eq!(
        [gpus("ann", "vision"), gpus("ann", "serving"), gpus("b.o", "serving")],
        [8, 2, 0].map(Gpus::whole)
    );
    assert_eq!(
        policy.classes[policy.default_class_of(&"ann".parse().unwrap(), &Default::default())]
            .policy,
        ClassPolicy::FairShare
    );
}

#[test]
fn a_pool_selects_nodes_by_name_pattern_or_label() {
    let pool = &read(TEAMS).pools[&"big".parse().unwrap()];
    let selector = Selector::new(pool).unwrap();
    let fast = [("tier".into(), "fast".into())].into();
    let by_name = ["gpu05", "gpu03", "dgx-a-b-1", "dgx--1", "dgx-a-12"]
        .map(|node| selector.selects(&node.parse().unwrap(), &Labels::default()));
    assert_eq!(by_name, [true, false, true, true, false]);
    assert!(selector.selects(&"gpu03".parse().unwrap(), &fast));
    assert_eq!(pool.quantum, Bytes::mib(1536));
}

#[test]
fn the_brakes_apply_always_only_if_an_admin_has_turned_one_on() {
    let always = |policy: &Policy| policy.classes.values().any(|class| class.brakes.always);
    let mut policy = Policy::read(&Policy::default().to_toml()).unwrap().0;
    policy.set("classes.default.brakes.predict", "false").unwrap();
    assert!(!always(&policy));
    policy.set("classes.default.brakes.doubling", "true").unwrap();
    assert!(always(&policy));

    for (initial_cap, expected) in [(0, false), (2, false), (4, true)] {
        let mut stored = serde_json::to_value(Policy::default()).unwrap();
        let brakes = stored["classes"]["default"]["brakes"].as_object_mut().unwrap();
        brakes.remove("always");
        brakes["initial_cap"] = initial_cap.into();
        assert_eq!(always(&serde_json::from_value(stored).unwrap()), expected);
    }
}

#[test]
fn only_the_access_keys_that_a_file_states_change() {
    let (current, _) = Policy::read("access = { users = ['@lab'], admins = ['@it'] }").unwrap();
    let apply = |text: &str| {
        let (mut policy, lines) = Policy::read(text).unwrap();
        let notes = policy.keep_unstated_access(&current.access, &lines);
        (policy.access, notes.len())
    };
    assert_eq!(apply("preempt = 'share'"), (current.access.clone(), 0));
    let (access, notes) = apply("[Access]\nUsers = []");
    assert!(access.users.is_empty());
    assert_eq!((&access.admins, notes), (&current.access.admins, 1));
}
