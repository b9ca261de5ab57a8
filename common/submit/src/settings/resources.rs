//! The settings for what each task gets.

use remuda_common::{
    base::units::{Gpus, yes_or_no},
    job::spec::{self, RoleSpec},
};

use super::{Accessor, Field, Flag, Group, Key, Offer, Scope, Setting, show};
use crate::values;

pub const GROUP: Group = Group {
    heading: "Resources for each task",
    settings: &[GPUS, GPU_MEMORY, CPUS, MEMORY, SCRATCH, EXCLUSIVE],
};

const GPUS: Setting = Setting {
    name: "gpus",
    flag: Offer::As(
        Flag::value(
            "gpus",
            "GPUS",
            "A count or a fraction of GPUs, with an optional model: `2`, `0.25`, `h100:2`",
        )
        .allow_hyphen(),
    ),
    key: Key::Single,
    field: Offer::As(Field::line("GPUs for each task", "1, 0.25 or h100:2").common()),
    scope: Scope::RoleSize(Accessor {
        show: show_gpus,
        reset: |role| {
            role.gpus = Gpus(0);
            role.gpu_model = None;
        },
    }),
    read: |builder, text| {
        (builder.role.gpu_model, builder.role.gpus) = values::gpus(text.trim())?;
        if let Some(batch) = &mut builder.job.slurm {
            batch.gpus_per_task = None;
        }
        Ok(())
    },
};

const GPU_MEMORY: Setting = Setting {
name: "gpu_memory",
flag: Offer::As(Flag::value("gpu-memory", "SIZE", "By itself, part of one GPU with this much memory, or `auto`. With --gpus, the minimum memory of each GPU").allow_hyphen()),
key: Key::Single,
field: Offer::As(Field::line("GPU memory", "20G, or auto")),
scope: Scope::RoleSize(Accessor { show: |role| show::size(role.gpu_memory, role.auto_gpu_memory), reset: |role| { role.gpu_memory = None; role.auto_gpu_memory = false; } }),
read: |builder, text| {
let size = values::size_unless_auto(text.trim(), spec::check_gpu_memory)?;
builder.role.gpu_memory = size;
builder.role.auto_gpu_memory = size.is_none();
Ok(())
},
};

const CPUS: Setting = Setting {
    name: "cpus",
    flag: Offer::As(
        Flag::value(
            "cpus",
            "CPUS",
            "A number of CPUs. By default, the GPUs' part of the node, or 1",
        )
        .allow_hyphen(),
    ),
    key: Key::Single,
    field: Offer::As(Field::line("CPUs", "its part of the node").common()),
    scope: Scope::RoleSize(Accessor {
        show: |role| show::optional(role.cpus),
        reset: |role| role.cpus = None,
    }),
    read: |builder, text| {
        builder.role.cpus = Some(spec::check_cpus(text.parse()?)?);
        if let Some(batch) = &mut builder.job.slurm {
            batch.cpus_per_task = None;
            batch.cpus_per_gpu = None;
        }
        Ok(())
    },
};

const MEMORY: Setting = Setting {
name: "memory",
flag: Offer::As(Flag::value("memory", "SIZE", "A size such as `16G`, or `auto` to go by earlier runs. By default, the GPUs' or CPUs' part of the node").allow_hyphen()),
key: Key::Single,
field: Offer::As(Field::line("Memory", "16G, or auto").common()),
scope: Scope::RoleSize(Accessor { show: |role| show::size(role.memory, role.auto_memory), reset: |role| { role.memory = None; role.auto_memory = false; } }),
read: |builder, text| {
let size = values::size_unless_auto(text.trim(), spec::check_memory)?;
builder.role.memory = size;
builder.role.auto_memory = size.is_none();
if let Some(batch) = &mut builder.job.slurm { batch.memory_per_cpu_bytes = None; batch.memory_per_gpu_bytes = None; }
Ok(())
},
};

const SCRATCH: Setting = Setting {
    name: "scratch",
    flag: Offer::As(
        Flag::value(
            "scratch",
            "SIZE",
            "Space on the node's disk to set aside, and to stay within. By default, what is free",
        )
        .allow_hyphen(),
    ),
    key: Key::Single,
    field: Offer::As(Field::line("Scratch space", "200G")),
    scope: Scope::Role(Accessor {
        show: |role| show::size(role.scratch, false),
        reset: |role| role.scratch = None,
    }),
    read: |builder, text| {
        builder.role.scratch = Some(spec::check_scratch(text.trim().parse()?)?);
        Ok(())
    },
};

const EXCLUSIVE: Setting = Setting {
    name: "exclusive",
    flag: Offer::As(Flag::switch("exclusive", "Give each task a whole node")),
    key: Key::Single,
    field: Offer::As(Field::switch("Give each task a whole node")),
    scope: Scope::Job(Accessor {
        show: |job| show::switch(job.exclusive),
        reset: |job| job.exclusive = false,
    }),
    read: |builder, text| {
        builder.job.exclusive = yes_or_no(text.trim())?;
        Ok(())
    },
};

fn show_gpus(role: &RoleSpec) -> String {
    match &role.gpu_model {
        Some(model) => format!("{model}:{}", role.gpus),
        None => show::unless_default(role.gpus, Gpus(0)),
    }
}
