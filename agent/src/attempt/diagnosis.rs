//! Decides whose fault it is when Docker refuses a container. The node is blamed only if a container
//! that is known to be good fails there too.

use std::sync::Arc;

use remuda_common::job::ending::NextTry;

use crate::{
    Node,
    failure::Failure,
    gpu::nvidia::{devices::Devices, image_requirement},
    off_thread,
    runtime::docker::{self, CONFLICT},
};

/// Docker's words for a mount that does not suit its target, or a limit too small to start under.
const OF_THE_JOB: [&str; 5] =
    ["not a directory", "is a directory", "duplicate mount point", "oom-killed", "memory limit"];

/// A start that failed for no known cause.
#[derive(Debug)]
pub(crate) struct Unexplained {
    pub detail: String,
    has_timed_out: bool,
    devices: Devices,
}

/// What Docker's words alone say.
pub(crate) fn classify(error: docker::Error, devices: &Devices) -> Failure {
    let text = error.to_string();
    let has_timed_out = matches!(error, docker::Error::NoAnswer { is_late: true, .. });
    match error {
        docker::Error::NoAnswer { is_late: false, .. } => error.into(),
        docker::Error::Refused { status: CONFLICT, .. } => Failure::Passing(text),
        _ if let Some(version) = image_requirement::in_refusal(&text) => {
            image_requirement::failure(version)
        }
        _ if OF_THE_JOB.iter().any(|words| text.to_lowercase().contains(words)) => {
            // The cause is at the end, behind the name of every layer that passed it on.
            let of_mount =
                text.split_once("to rootfs at ").map(|(_, end)| format!("cannot mount at {end}"));
            Failure::Job(of_mount.unwrap_or(text))
        }
        _ => Failure::Unexplained(Unexplained {
            detail: text,
            has_timed_out,
            devices: devices.clone(),
        }),
    }
}

pub(crate) async fn explain(node: &Arc<Node>, start: Unexplained) -> Failure {
    let Unexplained { detail, has_timed_out, devices } = start;
    let of_the_node = |failure| match failure {
        Failure::Node(_) => Failure::Node(detail.clone()),
        docker_is_away => docker_is_away,
    };
    let Err(failure) = node.run_known_good(&devices).await else {
        return if has_timed_out {
            Failure::Retry(detail, NextTry::Later)
        } else {
            Failure::Retry(detail, NextTry::OnAnotherNode)
        };
    };
    let Some(injector) = devices.injector else { return of_the_node(failure) };

    let for_thread = node.clone();
    let without_gpus = match off_thread(move || Devices::of_node(&for_thread.config)).await {
        Ok(devices) => node.run_known_good(&devices).await,
        Err(error) => Err(error.into()),
    };
    if let Err(failure) = without_gpus {
        return of_the_node(failure);
    }
    // Only the toolkit is at fault. The next start takes another way, or gives the task back.
    node.toolkit.note_fault(injector, &devices.gpus, &failure.to_string());
    node.recheck.notify_one();
    Failure::Passing(detail)
}
