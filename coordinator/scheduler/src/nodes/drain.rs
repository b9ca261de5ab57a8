//! Draining, resuming and labelling nodes: by an operator, or automatically after a script has failed.

use std::collections::BTreeSet;

use remuda_common::{
    base::{
        error::{ErrorCode, UserError, excerpt, quoted},
        ids::{GpuUuid, NodeName, UserName},
        limits,
        time::Timestamp,
        units::Seconds,
    },
    node::{
        inventory::{Gpu, check_labels},
        maintenance::{Drain, DrainRequest, LabelChanges},
    },
};

use crate::{
    nodes::snapshot::NodeSnapshot,
    state::{State, event::Event},
};

/// A time that was typed as `now` has passed when it arrives. It is accepted up to this much late.
pub(crate) const JUST_NOW: Seconds = Seconds::minutes(5);

/// The card that an index or a UUID names, or all the node's cards if `gpu` is `None`.
fn find_cards(node: NodeSnapshot<'_>, gpu: Option<&str>) -> Result<BTreeSet<GpuUuid>, UserError> {
    let gpus = node.inventory().gpus.iter();
    let Some(name) = gpu else { return Ok(gpus.map(|gpu| gpu.card().clone()).collect()) };
    let is_named = |gpu: &&Gpu| {
        name.parse() == Ok(gpu.index)
            || gpu.uuid.as_str().eq_ignore_ascii_case(name)
            || gpu.card().as_str().eq_ignore_ascii_case(name)
    };
    let cards: BTreeSet<GpuUuid> = gpus.filter(is_named).map(|gpu| gpu.card().clone()).collect();
    if cards.is_empty() {
        return Err(UserError::new(format!("{} has no GPU {}", node.name, quoted(name)))
            .code(ErrorCode::NotFound)
            .hint("`remuda gpus` lists them"));
    }
    Ok(cards)
}

/// Plans a drain. It stops no job, and replaces any earlier drain of the same node or card.
pub(crate) fn plan_drain(
    now: Timestamp,
    node: NodeSnapshot<'_>,
    by: UserName,
    request: DrainRequest,
) -> Result<Vec<Event>, UserError> {
    let DrainRequest { gpu, at, reason } = request;
    let cards = find_cards(node, gpu.as_deref())?;
    let at = at.unwrap_or(now);
    if at + JUST_NOW < now || at > now + limits::TIME {
        return Err(UserError::new(format!("{at:#} is past, or more than {} away", limits::TIME)));
    }
    let reason = reason.map(|reason| excerpt(&reason, limits::DETAIL_CHARACTERS));
    let drain = Drain { at: at.max(now), has_begun: at <= now, reason, by };
    let targets: Vec<Option<GpuUuid>> =
        if gpu.is_some() { cards.into_iter().map(Some).collect() } else { vec![None] };
    for (card, old) in node.record.drains() {
        if old.has_begun && !drain.has_begun && targets.contains(&card.cloned()) {
            let name = gpu.map_or(node.name.to_string(), |gpu| format!("{}:{gpu}", node.name));
            return Err(UserError::new(format!("{name} is already {old}"))
                .code(ErrorCode::Conflict)
                .hint("to set a later time, resume it first"));
        }
    }
    let set = |card| Event::DrainSet { node: node.name.clone(), card, drain: Some(drain.clone()) };
    Ok(targets.into_iter().map(set).collect())
}

/// Drains a node whose prolog or epilog has failed, so that the next job does not find what the
/// last one has left.
pub(crate) fn after_script_failure(
    now: Timestamp,
    state: &State,
    node: &NodeName,
    failure: &str,
) -> Option<Event> {
    let record = state.records().nodes.get(node).filter(|record| !record.is_drained())?;
    let mut reason = excerpt(failure, limits::DETAIL_CHARACTERS);
    if let Some(planned) = &record.drain {
        reason += &format!("; it was also {planned}");
    }
    let drain = Drain { at: now, has_begun: true, reason: Some(reason), by: UserName::scheduler() };
    Some(Event::DrainSet { node: node.clone(), card: None, drain: Some(drain) })
}

/// Begins the earliest planned drain, if its time has come.
pub(crate) fn begin_due_drain(now: Timestamp, state: &State) -> Option<Event> {
    let (_, node) = state.index().drains.first().filter(|(at, _)| *at <= now)?;
    let mut drains = state.records().nodes.get(node)?.drains();
    let (card, drain) = drains.find(|(_, drain)| !drain.has_begun && drain.at <= now)?;
    let drain = Some(Drain { has_begun: true, ..drain.clone() });
    Some(Event::DrainSet { node: node.clone(), card: card.cloned(), drain })
}

/// Plans the end of the drains and quarantines of a node or of one card. Missing GPUs are
/// forgotten.
pub(crate) fn plan_resume(
    node: NodeSnapshot<'_>,
    gpu: Option<&str>,
) -> Result<Vec<Event>, UserError> {
    let cards = find_cards(node, gpu)?;
    let mut events = Vec::new();
    for (card, _) in node.record.drains() {
        if gpu.is_none() || card.is_some_and(|card| cards.contains(card)) {
            events.push(Event::DrainSet {
                node: node.name.clone(),
                card: card.cloned(),
                drain: None,
            });
        }
    }
    for card in cards {
        if node.record.is_out_of_service(&card) {
            events.push(Event::GpuResumed { node: node.name.clone(), card });
        }
    }
    Ok(events)
}

/// Plans a change of labels. There is no event if the labels stay as they are.
pub(crate) fn plan_labels(
    node: NodeSnapshot<'_>,
    changes: LabelChanges,
) -> Result<Option<Event>, UserError> {
    let mut changed = node.record.clone();
    changed.labels.extend(changes);
    changed.labels.retain(|key, value| node.record.described.labels.get(key) != value.as_ref());
    changed.rebuild_inventory();
    check_labels(&changed.inventory.labels)?;
    if changed.labels == node.record.labels {
        return Ok(None);
    }
    Ok(Some(Event::NodeLabelled { node: node.name.clone(), labels: changed.labels }))
}
