//! The settings for how many tasks a job has, and which nodes they may use.

use remuda_common::{
    base::{error::UserError, hostlist, ids::RoleName, units::yes_or_no},
    job::spec::{self, Locality, RoleSpec},
    node::inventory::{check_labels, read_labels},
};

use super::{Accessor, Field, Flag, Group, Key, Offer, Scope, Setting, show};
use crate::values::{self, TaskRange};

pub const GROUP: Group = Group {
    heading: "Tasks and nodes",
    settings: &[
        REPLICAS, NODES, ARRAY, LOCALITY, LABELS, CONSTRAINT, HOSTS, EXCLUDE, CUDA, AUXILIARY,
        AFTER, LEAD,
    ],
};

const REPLICAS: Setting = Setting {
name: "replicas",
flag: Offer::As(Flag::value("replicas", "N", "Run this many tasks at once; they may share nodes. `2..16` grows and shrinks with your share").allow_hyphen().conflicts_with("nodes")),
key: Key::Single,
field: Offer::As(Field::line("Tasks", "1").common()),
scope: Scope::RoleSize(Accessor { show: |role| if role.one_per_node { String::new() } else { show_task_count(role) }, reset: reset_task_count }),
read: |builder, text| {
let range: TaskRange = text.trim().parse()?;
builder.role.replicas = range.min;
builder.role.max_replicas = range.max_replicas();
builder.role.elastic = range.max > range.min;
builder.role.one_per_node = false;
Ok(())
},
};

pub const NODES: Setting = Setting {
name: "nodes",
flag: Offer::As(Flag::value("nodes", "N", "Run one task on each of this many nodes, all at once; `2..8` takes as many as are free").allow_hyphen()),
key: Key::Single,
field: Offer::As(Field::line("Or one task on each of this many nodes", "4")),
scope: Scope::RoleSize(Accessor { show: |role| if role.one_per_node { show_task_count(role) } else { String::new() }, reset: reset_task_count }),
read: |builder, text| {
let range: TaskRange = text.trim().parse()?;
builder.role.replicas = range.min;
builder.role.max_replicas = range.max_replicas();
builder.role.elastic = false;
builder.role.one_per_node = true;
Ok(())
},
};

pub(crate) const ARRAY: Setting = Setting {
name: "array",
flag: Offer::As(Flag::value("array", "INDEXES", "Run one task for each index: `0-999`, `1,4,10-20:2`, or `0-999%8` for at most 8 at once").allow_hyphen()),
key: Key::Single,
field: Offer::As(Field::line("Array", "0-99%8")),
scope: Scope::Job(Accessor { show: |job| show::optional(job.array.as_ref()), reset: |job| job.array = None }),
read: |builder, text| {
builder.job.array = Some(text.trim().parse()?);
Ok(())
},
};

const LOCALITY: Setting = Setting {
    name: "locality",
    flag: Offer::As(Flag::value(
        "locality",
        "LOCALITY",
        "How tasks are placed across racks and nodes: `pack` (the default), `spread` or `any`",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Locality", "pack, spread or any")),
    scope: Scope::Job(Accessor {
        show: |job| show::unless_default(job.locality, Locality::Pack),
        reset: |job| job.locality = Locality::Pack,
    }),
    read: |builder, text| {
        let with_hint = |error: UserError| error.hint("`pack` is the default");
        builder.job.locality = text.trim().parse().map_err(with_hint)?;
        Ok(())
    },
};

const LABELS: Setting = Setting {
    name: "labels",
    flag: Offer::As(
        Flag::value("label", "KEY=VALUE", "Use only nodes with this label").repeatable(),
    ),
    key: Key::Labels,
    field: Offer::As(Field::line("Only nodes with these labels", "net=ib")),
    scope: Scope::Role(Accessor { show: show_labels, reset: |role| role.labels.clear() }),
    read: |builder, text| {
        builder.role.labels.extend(read_labels(text)?);
        check_labels(&builder.role.labels)
    },
};

pub(crate) const CONSTRAINT: Setting = Setting {
    name: "constraint",
    flag: Offer::As(
        Flag::value(
            "constraint",
            "FEATURES",
            "Use only nodes with these features, each a label or a GPU model: `nvlink&a100|h100`",
        )
        .repeatable(),
    ),
    key: Key::List,
    field: Offer::As(Field::line("Only nodes with these features", "nvlink&a100|h100")),
    scope: Scope::Role(Accessor {
        show: |role| show::list(&role.features, "&"),
        reset: |role| role.features.clear(),
    }),
    read: |builder, text| {
        for feature in text.split(['&', ',']).map(str::trim) {
            spec::check_feature(feature)?;
            builder.role.features.insert(feature.to_owned());
        }
        Ok(())
    },
};

pub(crate) const HOSTS: Setting = Setting {
    name: "hosts",
    flag: Offer::As(Flag::value("hosts", "NODES", "Use only these nodes, such as `gpu[01-08]`")),
    key: Key::JoinedList,
    field: Offer::As(Field::line("Only these nodes", "gpu[01-08]")),
    scope: Scope::Role(Accessor {
        show: |role| show::list(&role.hosts, ","),
        reset: |role| role.hosts.clear(),
    }),
    read: |builder, text| {
        builder.role.hosts = hostlist::expand(text)?.into_iter().collect();
        Ok(())
    },
};

pub(crate) const EXCLUDE: Setting = Setting {
    name: "exclude",
    flag: Offer::As(Flag::value("exclude", "NODES", "Never use these nodes")),
    key: Key::JoinedList,
    field: Offer::As(Field::line("Never these nodes", "gpu03")),
    scope: Scope::Role(Accessor {
        show: |role| show::list(&role.exclude, ","),
        reset: |role| role.exclude.clear(),
    }),
    read: |builder, text| {
        builder.role.exclude = hostlist::expand(text)?.into_iter().collect();
        Ok(())
    },
};

const CUDA: Setting = Setting {
    name: "cuda",
    flag: Offer::As(Flag::value(
        "cuda",
        "VERSION",
        "Use only nodes whose driver supports this version of CUDA, such as `12.8`",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Minimum CUDA of the driver", "12.8")),
    scope: Scope::Role(Accessor {
        show: |role| show::optional(role.cuda.as_ref()),
        reset: |role| role.cuda = None,
    }),
    read: |builder, text| {
        builder.role.cuda = Some(text.trim().parse()?);
        Ok(())
    },
};

const AUXILIARY: Setting = Setting {
    name: "auxiliary",
    flag: Offer::Omitted { reason: "flags describe a job of one role" },
    key: Key::Single,
    field: Offer::As(Field::switch("This role serves the others, and stops when they end")),
    scope: Scope::Role(Accessor {
        show: |role| show::switch(role.auxiliary),
        reset: |role| role.auxiliary = false,
    }),
    read: |builder, text| {
        builder.role.auxiliary = yes_or_no(text.trim())?;
        Ok(())
    },
};

const AFTER: Setting = Setting {
    name: "after",
    flag: Offer::Omitted { reason: "flags describe a job of one role" },
    key: Key::List,
    field: Offer::As(Field::line("Start after these roles have finished", "prepare")),
    scope: Scope::Role(Accessor {
        show: |role| show::list(&role.after, ", "),
        reset: |role| role.after.clear(),
    }),
    read: |builder, text| {
        let with_hint =
            |error: UserError| error.hint("name a role; `after_ok` waits for another job");
        let roles: Vec<RoleName> = values::list(text).map_err(with_hint)?;
        builder.role.after.extend(roles);
        Ok(())
    },
};

const LEAD: Setting = Setting {
    name: "lead",
    flag: Offer::Omitted { reason: "flags describe a job of one role" },
    key: Key::Single,
    field: Offer::As(Field::line("The role whose outcome is the job's", "worker")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.lead.as_ref()),
        reset: |job| job.lead = None,
    }),
    read: |builder, text| {
        builder.job.lead = Some(text.trim().parse()?);
        Ok(())
    },
};

fn show_task_count(role: &RoleSpec) -> String {
    match role.max_replicas {
        Some(max) => format!("{}..{max}", role.replicas),
        None => show::unless_default(role.replicas, 1),
    }
}

/// `nodes` and `replicas` are two ways to give one count, so resetting either resets both.
fn reset_task_count(role: &mut RoleSpec) {
    role.replicas = 1;
    role.max_replicas = None;
    role.elastic = false;
    role.one_per_node = false;
}

fn show_labels(role: &RoleSpec) -> String {
    let pairs = role.labels.iter().map(|(key, value)| format!("{key}={value}"));
    show::list(pairs, ",")
}
