//! The map of the cluster, with one cell for each GPU. Every category of cell has text or a pattern
//! as well as a colour. The styles are in `figures.css`.

use std::{cmp::Reverse, collections::BTreeMap};

use maud::{Markup, html};
use remuda_common::{
    api::nodes::GpuView,
    base::ids::{JobId, UserName},
    job::resource_usage::BUSY_ABOVE_PERCENT,
    node::state::{GpuState, NodeState},
};
use remuda_coordinator::portal_backend::NodeSnapshot;

use super::format::count;

/// The CSS classes of the users who get a colour of their own. The names are short because a large
/// map repeats them thousands of times.
const OWNER_CLASSES: [&str; 7] = ["o0", "o1", "o2", "o3", "o4", "o5", "o6"];
/// On a map with more GPUs than this, cells are too small for text.
const MAX_GPUS_WITH_TEXT: usize = 256;
const MAX_GPUS_IN_STRIP: usize = 16;

/// What the colour of a cell shows.
#[derive(Clone, Copy)]
pub enum Colouring {
    Owner,
    Utilisation,
    Health,
}

/// One entry of the legend.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Category<'a> {
    legend_order: usize,
    class: &'static str,
    meaning: &'a str,
}

const fn category<'a>(legend_order: usize, class: &'static str, meaning: &'a str) -> Category<'a> {
    Category { legend_order, class, meaning }
}

// By owner. The users with a colour of their own come before these.
const OTHER_USERS: Category = category(10, "others", "other users");
const SEVERAL_USERS: Category = category(11, "shared", "several users");

// By utilisation.
const HIGH_USE: Category = category(0, "u3", "80% or more");
const MEDIUM_USE: Category = category(1, "u2", "50 to 79%");
const LOW_USE: Category = category(2, "u1", "under 50%");
const IDLE: Category = category(3, "u0", "held, but idle");
const NOT_MEASURED: Category = category(4, "unknown", "held, not measured");

// By owner and by utilisation, for a GPU that no job holds.
const FREE: Category = category(20, "free", "free");
const USED_OUTSIDE: Category = category(21, "outside", "used outside remuda");
const UNAVAILABLE: Category = category(22, "unavailable", "unavailable");

// By health.
const HEALTHY: Category = category(0, "healthy", "sound");
const SUSPECT: Category = category(1, "suspect", "needs a look");
const DRAINED: Category = category(2, "unavailable", "drained");
const FAULTY: Category = category(3, "faulty", "faulty");
const NOT_ANSWERING: Category = category(4, "unknown", "node not answering");

/// How one GPU is drawn.
struct Cell<'a> {
    category: Category<'a>,
    text: String,
}

impl<'a> Cell<'a> {
    fn new(category: Category<'a>, text: impl Into<String>) -> Self {
        Self { category, text: text.into() }
    }
}

fn unallocated_cell(gpu: &GpuView) -> Cell<'static> {
    match gpu.state {
        GpuState::Unavailable if !gpu.outsiders.is_empty() && !gpu.is_faulty => {
            Cell::new(USED_OUTSIDE, "ext")
        }
        GpuState::Unavailable => Cell::new(UNAVAILABLE, "×"),
        _ => Cell::new(FREE, ""),
    }
}

fn utilisation_cell(gpu: &GpuView) -> Cell<'static> {
    if gpu.state != GpuState::Allocated {
        return unallocated_cell(gpu);
    }
    let Some(percent) = gpu.utilization_percent else { return Cell::new(NOT_MEASURED, "?") };
    let category = match percent {
        _ if percent <= BUSY_ABOVE_PERCENT => IDLE,
        ..50 => LOW_USE,
        50..80 => MEDIUM_USE,
        _ => HIGH_USE,
    };
    Cell::new(category, percent.to_string())
}

fn health_cell(node_state: NodeState, gpu: &GpuView) -> Cell<'static> {
    let gpu_is_drained = gpu.drain.as_ref().is_some_and(|drain| drain.has_begun);
    match node_state {
        _ if gpu.is_faulty => Cell::new(FAULTY, "×"),
        NodeState::Faulty => Cell::new(FAULTY, "×"),
        NodeState::Lost | NodeState::Suspect => Cell::new(NOT_ANSWERING, "?"),
        NodeState::Draining | NodeState::Drained => Cell::new(DRAINED, "–"),
        NodeState::Ready if gpu_is_drained => Cell::new(DRAINED, "–"),
        NodeState::Ready if gpu.reason.is_some() => Cell::new(SUSPECT, "!"),
        NodeState::Ready => Cell::new(HEALTHY, "ok"),
    }
}

/// One node's GPUs by utilisation, small enough for a row of a table.
pub fn strip(gpus: &[GpuView]) -> Markup {
    html! {
        span.strip.dense aria-hidden="true" {
            @for gpu in gpus.iter().take(MAX_GPUS_IN_STRIP) { i.(utilisation_cell(gpu).category.class) {} }
        }
    }
}

fn prefix(name: &str, length: usize) -> String {
    name.chars().take(length).collect()
}

/// Draws the same nodes in any [`Colouring`].
pub struct GpuMap<'a> {
    nodes: &'a [NodeSnapshot],
    owners: BTreeMap<JobId, &'a UserName>,
    /// The users who hold the most GPUs, in the order of [`OWNER_CLASSES`].
    top_users: Vec<&'a UserName>,
}

impl<'a> GpuMap<'a> {
    pub fn new(nodes: &'a [NodeSnapshot]) -> Self {
        let mut owners = BTreeMap::new();
        for (job, owner) in nodes.iter().flat_map(|node| &node.job_owners) {
            owners.insert(*job, owner);
        }

        let mut gpus_held = BTreeMap::<&UserName, usize>::new();
        for gpu in nodes.iter().flat_map(|node| &node.gpus) {
            if let Some(owner) = gpu.jobs.first().and_then(|job| owners.get(job)) {
                *gpus_held.entry(*owner).or_default() += 1;
            }
        }
        let mut top_users: Vec<_> = gpus_held.keys().copied().collect();
        top_users.sort_by_key(|user| Reverse(gpus_held[user]));
        top_users.truncate(OWNER_CLASSES.len());
        // Sorted by name, so that two users keep their colours when one overtakes the other.
        top_users.sort();
        Self { nodes, owners, top_users }
    }

    fn owner_cell(&self, gpu: &GpuView) -> Cell<'a> {
        let mut owners = gpu.jobs.iter().filter_map(|job| self.owners.get(job).copied());
        let Some(owner) = owners.next() else { return unallocated_cell(gpu) };
        if owners.any(|other| other != owner) {
            return Cell::new(SEVERAL_USERS, "+");
        }
        let category = match self.top_users.iter().position(|user| *user == owner) {
            Some(position) => category(position, OWNER_CLASSES[position], owner.as_str()),
            None => OTHER_USERS,
        };
        Cell::new(category, self.abbreviate(owner.as_str()))
    }

    /// The first three letters of a user's name. If another of the top users has the same three,
    /// the third gives way to a number.
    fn abbreviate(&self, name: &str) -> String {
        let top_names = self.top_users.iter().map(|user| user.as_str());
        let similar: Vec<_> =
            top_names.filter(|other| prefix(other, 3) == prefix(name, 3)).collect();
        if similar.iter().all(|other| *other == name) {
            return prefix(name, 3);
        }
        match similar.iter().position(|other| *other == name) {
            Some(position) => format!("{}{}", prefix(name, 2), position + 1),
            None => format!("{}…", prefix(name, 2)),
        }
    }

    fn tooltip(&self, gpu: &GpuView) -> String {
        let mut details = Vec::new();
        details.extend(gpu.model.clone());
        for job in &gpu.jobs {
            details.push(match self.owners.get(job) {
                Some(owner) => format!("job {job} of {owner}"),
                None => format!("job {job}"),
            });
        }
        if gpu.jobs.is_empty() {
            details.push(gpu.state.to_string());
        }
        if let Some(percent) = gpu.utilization_percent {
            details.push(format!("{percent}% busy"));
        }
        details.extend(gpu.reason.clone());
        format!("{} GPU {}: {}", gpu.node, gpu.index, details.join(", "))
    }

    fn cell(&self, colouring: Colouring, node_state: NodeState, gpu: &GpuView) -> Cell<'a> {
        match colouring {
            Colouring::Owner => self.owner_cell(gpu),
            Colouring::Utilisation => utilisation_cell(gpu),
            Colouring::Health => health_cell(node_state, gpu),
        }
    }

    /// A node on a small map: its name, and cells with text and links of their own.
    fn node_with_text(&self, snapshot: &NodeSnapshot, cells: &[Cell]) -> Markup {
        let node_url = format!("/nodes/{}", snapshot.node.name);
        html! {
            div.node {
                a href=(node_url) { (snapshot.node.name) }
                div.cells {
                    @for (gpu, cell) in snapshot.gpus.iter().zip(cells) {
                        @let tooltip = self.tooltip(gpu);
                        @let url = gpu.jobs.first().map_or(node_url.clone(), |job| format!("/jobs/{job}"));
                        // The Tab key skips the cells, because the node's page has the same links.
                        a.cell.(cell.category.class) title=(tooltip) aria-label=(tooltip) tabindex="-1" href=(url) {
                            (cell.text)
                        }
                    }
                }
            }
        }
    }

    fn legend(&self, counts: &BTreeMap<Category, u64>, is_dense: bool) -> Markup {
        html! {
            ul.legend.dense[is_dense] {
                @for (category, gpus) in counts {
                    li {
                        i.(category.class) {}
                        (category.meaning)
                        @if !is_dense && OWNER_CLASSES.contains(&category.class) {
                            @let abbreviation = self.abbreviate(category.meaning);
                            @if !category.meaning.starts_with(&abbreviation) { " (" (abbreviation) ")" }
                        }
                        " " b { (count(*gpus)) }
                    }
                }
            }
        }
    }

    pub fn draw(&self, colouring: Colouring) -> Markup {
        let total_gpus: usize = self.nodes.iter().map(|node| node.gpus.len()).sum();
        let is_dense = total_gpus > MAX_GPUS_WITH_TEXT;
        let size_class = match total_gpus {
            0..=32 => "large",
            _ if !is_dense => "medium",
            _ if total_gpus <= 2048 => "small dense",
            _ => "tiny dense",
        };

        let mut counts = BTreeMap::<Category, u64>::new();
        let mut blocks = Vec::new();
        for snapshot in self.nodes.iter().filter(|snapshot| !snapshot.gpus.is_empty()) {
            let node = &snapshot.node;
            let cells: Vec<_> =
                snapshot.gpus.iter().map(|gpu| self.cell(colouring, node.state, gpu)).collect();
            for cell in &cells {
                *counts.entry(cell.category).or_default() += 1;
            }
            blocks.push(if is_dense {
                html! {
                    a href={ "/nodes/" (node.name) } title=(node.name) tabindex="-1" {
                        @for cell in &cells { i.(cell.category.class) {} }
                    }
                }
            } else {
                self.node_with_text(snapshot, &cells)
            });
        }

        html! {
            (self.legend(&counts, is_dense))
            div.map.(size_class) aria-hidden=[is_dense.then_some("true")] {
                @for block in &blocks { (block) }
            }
            @if is_dense {
                p.muted { "Each block is a node. " a href="/nodes" { "The list of nodes" } " has their names." }
            }
        }
    }
}
