//! The cluster as one cell for each GPU. Every kind of cell has a sign or a pattern beside its colour.

use std::{cmp::Reverse, collections::BTreeMap};

use maud::{Markup, html};
use remuda_common::{
    api::nodes::{GpuView, NodeView},
    base::{
        ids::{JobId, UserName},
        text::joined,
    },
    job::resource_usage::BUSY_ABOVE_PERCENT,
    node::state::{GpuState, NodeState},
};

use super::parts::count;

const OWNER_CLASSES: [&str; 7] = ["o0", "o1", "o2", "o3", "o4", "o5", "o6"];
/// With more GPUs, cells are too small for words.
const MAX_WITH_WORDS: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Colouring {
    Owner,
    Utilisation,
    Health,
}

pub(super) struct Machine {
    pub node: NodeView,
    pub gpus: Vec<GpuView>,
}

/// Its place in the legend, its class, and what it means.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind<'a>(usize, &'static str, &'a str);

const FREE: Kind = Kind(20, "free", "free");
const OUTSIDE: Kind = Kind(21, "outside", "used outside remuda");
const AWAY: Kind = Kind(22, "away", "unavailable");

pub(super) struct Map<'a> {
    machines: &'a [Machine],
    owners: &'a BTreeMap<JobId, UserName>,
    /// Those who hold the most, and so have a colour of their own.
    leaders: Vec<&'a UserName>,
}

fn unheld(gpu: &GpuView) -> (Kind<'static>, String) {
    match gpu.state {
        GpuState::Unavailable if !gpu.outsiders.is_empty() && !gpu.is_faulty => {
            (OUTSIDE, "ext".into())
        }
        GpuState::Unavailable => (AWAY, "×".into()),
        _ => (FREE, String::new()),
    }
}

fn by_utilisation(gpu: &GpuView) -> (Kind<'static>, String) {
    let kind = match gpu.utilization_percent {
        _ if gpu.state != GpuState::Allocated => return unheld(gpu),
        None => return (Kind(4, "unknown", "held, not measured"), "?".into()),
        Some(..=BUSY_ABOVE_PERCENT) => Kind(3, "u0", "held, but idle"),
        Some(..50) => Kind(2, "u1", "under 50%"),
        Some(..80) => Kind(1, "u2", "50 to 79%"),
        Some(_) => Kind(0, "u3", "80% or more"),
    };
    (kind, gpu.utilization_percent.unwrap_or_default().to_string())
}

fn by_health(node: &NodeView, gpu: &GpuView) -> (Kind<'static>, String) {
    let (kind, sign) = match node.state {
        _ if gpu.is_faulty => (Kind(3, "faulty", "faulty"), "×"),
        NodeState::Faulty => (Kind(3, "faulty", "faulty"), "×"),
        NodeState::Lost | NodeState::Suspect => (Kind(4, "unknown", "node not answering"), "?"),
        NodeState::Draining | NodeState::Drained => (Kind(2, "away", "drained"), "–"),
        _ if gpu.drain.as_ref().is_some_and(|it| it.has_begun) => (Kind(2, "away", "drained"), "–"),
        _ if gpu.reason.is_some() => (Kind(1, "doubtful", "needs a look"), "!"),
        _ => (Kind(0, "sound", "sound"), "ok"),
    };
    (kind, sign.into())
}

/// A node's GPUs in a row of a table.
pub(super) fn strip(machine: &Machine) -> Markup {
    html! {
        span.strip.dense aria-hidden="true" {
            @for gpu in machine.gpus.iter().take(16) { i.(by_utilisation(gpu).0.1) {} }
        }
    }
}

impl<'a> Map<'a> {
    pub fn new(machines: &'a [Machine], owners: &'a BTreeMap<JobId, UserName>) -> Self {
        let mut held = BTreeMap::<&UserName, usize>::new();
        let gpus = machines.iter().flat_map(|machine| &machine.gpus);
        for owner in gpus.filter_map(|gpu| owners.get(gpu.jobs.first()?)) {
            *held.entry(owner).or_default() += 1;
        }
        let mut leaders: Vec<_> = held.keys().copied().collect();
        leaders.sort_by_key(|user| Reverse(held[user]));
        leaders.truncate(OWNER_CLASSES.len());
        // Colours would otherwise swap whenever two of them change places.
        leaders.sort();
        Self { machines, owners, leaders }
    }

    fn by_owner(&self, gpu: &GpuView) -> (Kind<'a>, String) {
        let mut owners = gpu.jobs.iter().filter_map(|job| self.owners.get(job));
        let Some(owner) = owners.next() else { return unheld(gpu) };
        if owners.any(|other| other != owner) {
            return (Kind(11, "shared", "several users"), "+".into());
        }
        let kind = match self.leaders.iter().position(|leader| *leader == owner) {
            Some(place) => Kind(place, OWNER_CLASSES[place], owner.as_str()),
            None => Kind(10, "others", "other users"),
        };
        (kind, self.sign_of(owner.as_str()))
    }

    /// The start of the name, with a number where that is another's too.
    fn sign_of(&self, owner: &str) -> String {
        let start = |name: &str, length| name.chars().take(length).collect::<String>();
        let alike =
            self.leaders.iter().map(|it| it.as_str()).filter(|it| start(it, 3) == start(owner, 3));
        match (alike.clone().any(|it| it != owner), alike.into_iter().position(|it| it == owner)) {
            (false, _) => start(owner, 3),
            (true, Some(place)) => format!("{}{}", start(owner, 2), place + 1),
            (true, None) => start(owner, 2) + "…",
        }
    }

    fn describe(&self, gpu: &GpuView) -> String {
        let jobs = gpu.jobs.iter().map(|job| match self.owners.get(job) {
            Some(owner) => format!("job {job} of {owner}"),
            None => format!("job {job}"),
        });
        let state = gpu.jobs.is_empty().then(|| gpu.state.to_string());
        let busy = gpu.utilization_percent.map(|percent| format!("{percent}% busy"));
        let parts = gpu.model.clone().into_iter().chain(jobs).chain(state).chain(busy);
        format!("{} GPU {}: {}", gpu.node, gpu.index, joined(parts.chain(gpu.reason.clone()), ", "))
    }

    pub fn draw(&self, colouring: Colouring) -> Markup {
        let total: usize = self.machines.iter().map(|machine| machine.gpus.len()).sum();
        let is_dense = total > MAX_WITH_WORDS;
        let size = match is_dense {
            false if total <= 32 => "large",
            false => "medium",
            true if total <= 2048 => "small dense",
            true => "tiny dense",
        };
        let mut legend = BTreeMap::<Kind, u64>::new();
        let mut look = |node: &NodeView, gpu: &GpuView| {
            let (kind, sign) = match colouring {
                Colouring::Owner => self.by_owner(gpu),
                Colouring::Utilisation => by_utilisation(gpu),
                Colouring::Health => by_health(node, gpu),
            };
            *legend.entry(kind).or_default() += 1;
            (kind.1, sign)
        };
        let cells = html! {
            @for Machine { node, gpus } in self.machines.iter().filter(|it| !it.gpus.is_empty()) {
                @if is_dense {
                    a href={ "/nodes/" (node.name) } title=(node.name) tabindex="-1" {
                        @for gpu in gpus { i.(look(node, gpu).0) {} }
                    }
                } @else {
                    div.machine {
                        a href={ "/nodes/" (node.name) } { (node.name) }
                        div.cells {
                            @for gpu in gpus {
                                @let ((class, sign), words) = (look(node, gpu), self.describe(gpu));
                                // The node's page has the same, for the keyboard.
                                a.cell.(class) title=(words) aria-label=(words) tabindex="-1"
                                    href=(gpu.jobs.first().map_or(format!("/nodes/{}", node.name), |job| format!("/jobs/{job}")))
                                    { (sign) }
                            }
                        }
                    }
                }
            }
        };
        html! {
            ul.legend.dense[is_dense] {
                @for (Kind(_, class, meaning), number) in &legend {
                    @let sign = OWNER_CLASSES.contains(class).then(|| self.sign_of(meaning));
                    @let sign = sign.filter(|it| !is_dense && !meaning.starts_with(it.as_str()));
                    li { i.(class) {} (meaning) @if let Some(sign) = sign { " (" (sign) ")" } " " b { (count(*number)) } }
                }
            }
            div.map.(size) aria-hidden=[is_dense.then_some("true")] { (cells) }
            @if is_dense {
                p.muted { "Each block is a node. " a href="/nodes" { "The list of nodes" } " has their names." }
            }
        }
    }
}
