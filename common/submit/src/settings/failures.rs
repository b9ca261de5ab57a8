//! The settings for what a job waits for, and what happens when it fails or ends.

use remuda_common::{
    base::{
        error::UserError,
        limits,
        units::{whole_number, yes_or_no},
    },
    job::{
        dependencies::{Condition, Dependency},
        retries::Retries,
        spec::{self, JobSpec},
    },
};

use super::{Accessor, Field, Flag, Group, Key, Offer, Scope, Setting, show};
use crate::{builder::JobBuilder, values};

pub const GROUP: Group = Group {
    heading: "Dependencies and failures",
    settings: &[
        AFTER_OK,
        AFTER_ANY,
        AFTER_FAILED,
        RETRIES,
        RETRY_DELAY,
        REQUEUE,
        ON_NODE_LOSS,
        KEEP_GOING,
        SPECULATE,
        WEBHOOK,
    ],
};

const AFTER_OK: Setting = Setting {
    name: "after_ok",
    flag: Offer::As(
        Flag::value("after-ok", "IDS", "Start when these jobs have succeeded").repeatable(),
    ),
    key: Key::List,
    field: Offer::As(Field::line("After these jobs succeed", "12, 13")),
    scope: Scope::Job(Accessor {
        show: |job| show_dependencies(job, Condition::Ok),
        reset: |job| reset_dependencies(job, Condition::Ok),
    }),
    read: |builder, text| add_dependencies(builder, Condition::Ok, text),
};

const AFTER_ANY: Setting = Setting {
    name: "after_any",
    flag: Offer::As(
        Flag::value("after-any", "IDS", "Start when these jobs have ended").repeatable(),
    ),
    key: Key::List,
    field: Offer::As(Field::line("After these jobs end", "12, 13")),
    scope: Scope::Job(Accessor {
        show: |job| show_dependencies(job, Condition::Any),
        reset: |job| reset_dependencies(job, Condition::Any),
    }),
    read: |builder, text| add_dependencies(builder, Condition::Any, text),
};

const AFTER_FAILED: Setting = Setting {
    name: "after_failed",
    flag: Offer::As(
        Flag::value("after-failed", "IDS", "Start when these jobs have failed or been cancelled")
            .repeatable(),
    ),
    key: Key::List,
    field: Offer::As(Field::line("After these jobs fail", "12, 13")),
    scope: Scope::Job(Accessor {
        show: |job| show_dependencies(job, Condition::Failed),
        reset: |job| reset_dependencies(job, Condition::Failed),
    }),
    read: |builder, text| add_dependencies(builder, Condition::Failed, text),
};

const RETRIES: Setting = Setting {
    name: "retries",
    flag: Offer::As(
        Flag::value("retries", "N", "Start again after a failure, up to this many times")
            .allow_hyphen(),
    ),
    key: Key::Single,
    field: Offer::As(Field::line("Retries", "0")),
    scope: Scope::Job(Accessor {
        show: |job| show::unless_default(job.retries.count, 0),
        reset: |job| job.retries.count = 0,
    }),
    read: |builder, text| {
        let count = whole_number(text.trim())?;
        spec::within(count, 0, limits::RETRIES.into(), "the number of retries")?;
        builder.job.retries.count = count as u32;
        Ok(())
    },
};

const RETRY_DELAY: Setting = Setting {
    name: "retry_delay",
    flag: Offer::As(Flag::value(
        "retry-delay",
        "DURATION",
        "The pause before the first retry. It then doubles. By default, 10s",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Pause before the first retry", "10s")),
    scope: Scope::Job(Accessor {
        show: |job| show::unless_default(job.retries.delay, Retries::default().delay),
        reset: |job| job.retries.delay = Retries::default().delay,
    }),
    read: |builder, text| {
        builder.job.retries.delay = text.parse()?;
        Ok(())
    },
};

const REQUEUE: Setting = Setting {
    name: "requeue",
    flag: Offer::Omitted {
        reason: "it stands for Slurm's `--no-requeue`, which batch scripts give",
    },
    key: Key::Single,
    field: Offer::As(Field::line("Requeue after a preemption or a lost node", "true")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.retries.requeue),
        reset: |job| job.retries.requeue = None,
    }),
    read: |builder, text| {
        builder.job.retries.requeue = Some(yes_or_no(text.trim())?);
        Ok(())
    },
};

const ON_NODE_LOSS: Setting = Setting {
    name: "on_node_loss",
    flag: Offer::As(Flag::value(
        "on-node-loss",
        "CHOICE",
        "When a node stops answering: `requeue` (the default), `wait` for the node, or `fail`",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("When a node is lost", "requeue, wait or fail")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.retries.on_node_loss.as_ref()),
        reset: |job| job.retries.on_node_loss = None,
    }),
    read: |builder, text| {
        builder.job.retries.on_node_loss = Some(text.trim().parse()?);
        Ok(())
    },
};

const KEEP_GOING: Setting = Setting {
    name: "keep_going",
    flag: Offer::As(Flag::switch("keep-going", "Run every task of an array, however many fail")),
    key: Key::Single,
    field: Offer::As(Field::switch("Run every task of an array, however many fail")),
    scope: Scope::Job(Accessor {
        show: |job| show::switch(job.keep_going),
        reset: |job| job.keep_going = false,
    }),
    read: |builder, text| {
        builder.job.keep_going = yes_or_no(text.trim())?;
        Ok(())
    },
};

const SPECULATE: Setting = Setting {
    name: "speculate",
    flag: Offer::As(Flag::switch(
        "speculate",
        "Give each straggler of an array one duplicate. The first of the two to succeed counts",
    )),
    key: Key::Single,
    field: Offer::As(Field::switch("Duplicate an array's stragglers")),
    scope: Scope::Job(Accessor {
        show: |job| show::switch(job.speculate),
        reset: |job| job.speculate = false,
    }),
    read: |builder, text| {
        builder.job.speculate = yes_or_no(text.trim())?;
        Ok(())
    },
};

const WEBHOOK: Setting = Setting {
    name: "webhook",
    flag: Offer::As(Flag::value("webhook", "URL", "POST the job to this URL when it has ended")),
    key: Key::Single,
    field: Offer::As(Field::line("Webhook to call when it ends", "https://host/path")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.webhook.as_ref()),
        reset: |job| job.webhook = None,
    }),
    read: |builder, text| {
        builder.job.webhook = Some(text.parse()?);
        Ok(())
    },
};

fn add_dependencies(
    builder: &mut JobBuilder,
    condition: Condition,
    text: &str,
) -> Result<(), UserError> {
    // Slurm separates the ids with colons.
    for job in values::list(&text.replace(':', ","))? {
        builder.job.after.jobs.push(Dependency { job, condition });
    }
    Ok(())
}

fn show_dependencies(job: &JobSpec, condition: Condition) -> String {
    let matching = job.after.jobs.iter().filter(|dependency| dependency.condition == condition);
    show::list(matching.map(|dependency| dependency.job), ", ")
}

fn reset_dependencies(job: &mut JobSpec, condition: Condition) {
    job.after.jobs.retain(|dependency| dependency.condition != condition);
}
