//! `sinfo`: lists partitions and nodes. Nodes that a format does not tell apart share a line.

use std::{collections::BTreeMap, ffi::OsString, rc::Rc, time::SystemTime};

use remuda_common::{
    api::slurm::{Partition, SlurmCluster, SlurmNode},
    job::slurm::CLUSTER_NAME,
};
use remuda_wire::{hostlist, slurm::getopt::Given};

use crate::{
    failure::{Outcome, print},
    format::{Field, Format, Style},
    frontend::Frontend,
    jobs,
    nodes::{self, LOAD_PARTITIONS_ERROR, State},
    options::{Grammar, Options, flag, value},
    text::{self, or},
};

const GRAMMAR: Grammar = Grammar {
    command: "sinfo",
    usage: "[OPTION...]",
    supported: &[
        // No partition is hidden, and there is one cluster, so the next four change nothing in Slurm either.
        flag("all", Some('a')),
        flag("federation", None),
        flag("hide", None),
        flag("local", None),
        value("clusters", Some('M')),
        flag("dead", Some('d')),
        flag("exact", Some('e')),
        value("format", Some('o')),
        value("Format", Some('O')),
        flag("list-reasons", Some('R')),
        flag("long", Some('l')),
        // Sizes are always in mebibytes.
        flag("noconvert", None),
        flag("Node", Some('N')),
        value("nodes", Some('n')),
        flag("noheader", Some('h')),
        value("partition", Some('p')),
        flag("responding", Some('r')),
        value("states", Some('t')),
        flag("summarize", Some('s')),
    ],
    refused: &[
        value("iterate", Some('i')),
        flag("json", None),
        flag("reservation", Some('T')),
        value("sort", Some('S')),
        flag("verbose", Some('v')),
        flag("yaml", None),
    ],
    aliases: &[("cluster", "clusters")],
    variables: &[
        ("SINFO_FORMAT", "format"),
        ("SINFO_PARTITION", "partition"),
        ("SLURM_CLUSTERS", "clusters"),
    ],
};

/// The fields that sum a line's nodes up.
const TOTALS: [&str; 5] = ["CPUsState", "NodeAI", "NodeAIOT", "NodeList", "Nodes"];
/// The fields that show the least of a line's nodes, with a `+` if others have more.
const MINIMUMS: [&str; 4] = ["CPUs", "Disk", "Memory", "SocketCoreThread"];

/// One line: some nodes of a partition.
struct Group {
    partition: Rc<Partition>,
    nodes: Vec<Rc<SlurmNode>>,
}

impl Group {
    /// A value that all the nodes have.
    fn common(&self, value: impl Fn(&SlurmNode) -> String) -> String {
        or(self.nodes.first().map(|node| value(node)), "n/a")
    }

    fn minimum(&self, amount: fn(&SlurmNode) -> u64) -> String {
        let amounts = || self.nodes.iter().map(|node| amount(node));
        let more = if amounts().min() == amounts().max() { "" } else { "+" };
        format!("{}{more}", amounts().min().unwrap_or(0))
    }

    fn cpus(&self) -> String {
        self.minimum(|node| text::cpus(node.view.cpus_total))
    }

    fn state(&self, name: fn(State) -> &'static str) -> String {
        self.common(|node| {
            format!(
                "{}{}",
                name(State::of(node)),
                if nodes::is_responding(node) { "" } else { "*" }
            )
        })
    }

    fn count(&self, states: &[State]) -> usize {
        self.nodes.iter().filter(|node| states.contains(&State::of(node))).count()
    }

    fn allocated_and_idle(&self) -> String {
        format!(
            "{}/{}",
            self.count(&[State::Mixed, State::Allocated, State::Draining]),
            self.count(&[State::Idle])
        )
    }

    fn cpus_by_state(&self) -> String {
        let mut allocated = 0;
        let mut idle = 0;
        let mut total = 0;
        for node in &self.nodes {
            let cpus = text::cpus(node.view.cpus_total);
            total += cpus;
            allocated += nodes::allocated_cpus(node);
            if State::of(node).takes_jobs() {
                idle += cpus - nodes::allocated_cpus(node);
            }
        }
        format!("{allocated}/{idle}/{}/{total}", total - allocated - idle)
    }
}

const fn field(
    letter: char,
    name: &'static str,
    title: &'static str,
    value: fn(&Group) -> String,
) -> Field<Group> {
    Field::of_queue(letter, name, title, value)
}

const FIELDS: &[Field<Group>] = &[
    field(' ', "AllocMem", "ALLOCMEM", |group| {
        group.common(|node| text::mebibytes(nodes::allocated_memory(node)).to_string())
    }),
    field('a', "Available", "AVAIL", |group| {
        if group.partition.is_up { "up" } else { "down" }.to_owned()
    }),
    field('V', "Cluster", "CLUSTER", |_| CLUSTER_NAME.to_owned()),
    field('c', "CPUs", "CPUS", Group::cpus),
    field('C', "CPUsState", "CPUS(A/I/O/T)", Group::cpus_by_state),
    field('L', "DefaultTime", "DEFAULTTIME", |group| {
        or(group.partition.default_time.map(text::short_duration), "n/a")
    }),
    field('d', "Disk", "TMP_DISK", |group| {
        group.minimum(|node| text::mebibytes(node.view.scratch_total_bytes))
    }),
    field('f', "Features", "AVAIL_FEATURES", |group| group.common(nodes::features)),
    field('b', "features_act", "ACTIVE_FEATURES", |group| group.common(nodes::features)),
    field('G', "Gres", "GRES", |group| group.common(nodes::gres)),
    field(' ', "GresUsed", "GRES_USED", |group| group.common(nodes::used_gres)),
    field('m', "Memory", "MEMORY", |group| {
        group.minimum(|node| text::mebibytes(node.view.memory_total_bytes))
    }),
    field('A', "NodeAI", "NODES(A/I)", Group::allocated_and_idle),
    field('F', "NodeAIOT", "NODES(A/I/O/T)", |group| {
        format!(
            "{}/{}/{}",
            group.allocated_and_idle(),
            group.count(&[State::Down, State::Drained]),
            group.nodes.len()
        )
    }),
    field('n', "NodeHost", "HOSTNAMES", |group| group.common(|node| node.view.name.to_string())),
    field('N', "NodeList", "NODELIST", |group| {
        text::host_list(group.nodes.iter().map(|node| node.view.name.as_str()))
    }),
    field('D', "Nodes", "NODES", |group| group.nodes.len().to_string()),
    field('P', "Partition", "PARTITION", |group| {
        format!("{}{}", group.partition.name, if group.partition.is_default { "*" } else { "" })
    }),
    field('R', "PartitionName", "PARTITION", |group| group.partition.name.clone()),
    field('E', "Reason", "REASON", |group| group.common(|node| or(nodes::reason(node), "none"))),
    field('z', "SocketCoreThread", "S:C:T", |group| format!("{}:1:1", group.cpus())),
    field('t', "StateCompact", "STATE", |group| group.state(State::short_name)),
    field('T', "StateLong", "STATE", |group| group.state(State::long_name)),
    field('l', "Time", "TIMELIMIT", |group| {
        or(group.partition.max_time.map(text::short_duration), "infinite")
    }),
    field('H', "TimeStamp", "TIMESTAMP", |group| {
        group.common(|node| {
            or(node.view.drain.as_ref().map(|drain| text::moment(drain.at)), "Unknown")
        })
    }),
    field('u', "User", "USER", |group| {
        group.common(|node| or(node.view.drain.as_ref().map(|drain| &drain.by), "Unknown"))
    }),
    // remuda has no such settings, so each has the value that Slurm shows without it.
    field('g', "Groups", "GROUPS", |_| "all".to_owned()),
    field('h', "OverSubscribe", "OVERSUBSCRIBE", |_| "NO".to_owned()),
    field('r', "Root", "ROOT", |_| "no".to_owned()),
    field('s', "Size", "JOB_SIZE", |_| "1-infinite".to_owned()),
    field('w', "Weight", "WEIGHT", |_| "1".to_owned()),
];

/// The format that the flags choose. `#` stands for a width that fits the longest name.
fn standard_format(options: &Options) -> &'static str {
    match (options.has("Node"), options.has("long")) {
        _ if options.has("summarize") => "%#P %.5a %.10l %.16F %N",
        (_, true) if options.has("list-reasons") => "%20E %12u %19H %6t %N",
        (_, false) if options.has("list-reasons") => "%20E %9u %19H %N",
        (true, true) => "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
        (true, false) => "%#N %.6D %.#P %6t",
        (false, true) => "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
        (false, false) => "%#P %.5a %.10l %.6D %.6t %N",
    }
}

fn read_format(options: &Options, cluster: &SlurmCluster) -> Outcome<Format<'static, Group>> {
    let node_width =
        cluster.nodes.iter().map(|node| node.view.name.as_str().len()).fold(9, usize::max);
    let partition_width =
        cluster.partitions.iter().map(|partition| partition.name.len() + 1).fold(9, usize::max);
    let of_letters = |text: &str| {
        let text = text.replace("%#N", &format!("%{node_width}N"));
        let text = text.replace("%#P", &format!("%{partition_width}P"));
        Format::of_letters(&text.replace("%.#P", &format!("%.{partition_width}P")), FIELDS)
    };
    let format = match options.last_of(&["format", "Format"]) {
        Some(Given { name: "Format", value }) => Format::of_names(value, FIELDS),
        Some(Given { value, .. }) => of_letters(value),
        None => of_letters(standard_format(options)),
    };
    format.map_err(|part| options.error(format!("Invalid node format specification: {part}")))
}

fn read_states(options: &Options) -> Outcome<Vec<State>> {
    let mut states = Vec::new();
    for word in options.list("states") {
        let word = word.to_lowercase();
        let found = State::ALL
            .into_iter()
            .find(|state| [state.long_name(), state.short_name()].contains(&word.as_str()));
        match (word.as_str(), found) {
            ("all", _) => states.extend(State::ALL),
            ("drain", _) => states.extend([State::Draining, State::Drained]),
            (_, Some(state)) => states.push(state),
            _ => return Err(options.error(format!("Bad state string: \"{word}\""))),
        }
    }
    if states.is_empty() {
        states.extend(
            State::ALL
                .into_iter()
                .filter(|state| !(options.has("list-reasons") && state.takes_jobs())),
        );
    }
    Ok(states)
}

/// Puts each node of each partition on a line, with all the others for which the format shows the same.
fn into_lines(singles: Vec<Group>, format: &Format<'_, Group>, options: &Options) -> Vec<Group> {
    let is_exact = options.has("exact");
    let tells_apart =
        |name: &str| !TOTALS.contains(&name) && (is_exact || !MINIMUMS.contains(&name));
    let mut positions = BTreeMap::new();
    let mut lines: Vec<Group> = Vec::new();
    for single in singles {
        let fields = format
            .columns
            .iter()
            .map(|column| column.field)
            .filter(|field| tells_apart(field.name));
        let mut key: Vec<_> = fields.map(|field| (field.value)(&single)).collect();
        if options.has("Node") {
            key.push(single.partition.name.clone());
            key.extend(single.nodes.iter().map(|node| node.view.name.to_string()));
        }
        let position = *positions.entry(key).or_insert(lines.len());
        match lines.get_mut(position) {
            Some(line) => line.nodes.extend(single.nodes),
            None => lines.push(single),
        }
    }
    // A line that spans partitions may have a node twice.
    for line in &mut lines {
        line.nodes.sort_by(|a, b| a.view.name.cmp(&b.view.name));
        line.nodes.dedup_by(|a, b| a.view.name == b.view.name);
    }
    lines
}

pub async fn run(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let options = GRAMMAR.read(words)?;
    if let Some(word) = options.operands.first() {
        return Err(options.error(format!("Unrecognized option: {word}")));
    }
    let states = read_states(&options)?;
    let named_nodes = options.nodes("nodes")?;
    let named_partitions = options.list("partition");
    let cluster = nodes::load(&jobs::connect(frontend, LOAD_PARTITIONS_ERROR)?).await?;
    let format = read_format(&options, &cluster)?;

    let is_selected = |node: &SlurmNode| {
        let wrong_side = if nodes::is_responding(node) { "dead" } else { "responding" };
        states.contains(&State::of(node))
            && (named_nodes.is_empty() || named_nodes.contains(&node.view.name))
            && !options.has(wrong_side)
    };
    let all_nodes: Vec<_> = cluster.nodes.into_iter().map(Rc::new).collect();
    let mut singles = Vec::new();
    for partition in cluster.partitions.into_iter().map(Rc::new) {
        if !named_partitions.is_empty() && !named_partitions.contains(&partition.name.as_str()) {
            continue;
        }
        let nodes = partition.nodes.iter().filter_map(|position| all_nodes.get(*position));
        let mut nodes: Vec<_> = nodes.filter(|node| is_selected(node)).cloned().collect();
        nodes.sort_by_key(|node| State::of(node));
        if nodes.is_empty()
            && !options.has("Node")
            && !options.has("list-reasons")
            && format.has(&["Partition", "PartitionName"])
        {
            singles.push(Group { partition: partition.clone(), nodes: Vec::new() });
        }
        singles.extend(
            nodes.into_iter().map(|node| Group { partition: partition.clone(), nodes: vec![node] }),
        );
    }
    if options.has("Node") {
        singles.sort_by_cached_key(|single| {
            let name = single.common(|node| node.view.name.to_string());
            let (prefix, number) = hostlist::split_number(&name);
            (prefix.to_owned(), number.len(), number.to_owned())
        });
    }

    let has_header = !options.has("noheader");
    if has_header && options.has("long") {
        print(text::date_line(SystemTime::now().into()))?;
    }
    if has_header && options.has("clusters") {
        print(format_args!("CLUSTER: {CLUSTER_NAME}"))?;
    }
    format.print(&Style::Queue, has_header, into_lines(singles, &format, &options))
}
