//! The settings for what a job runs, and in what surroundings.

use remuda_common::{
    base::{
        error::{UserError, quoted},
        units::yes_or_no,
    },
    job::spec::{self, RoleSpec},
};

use super::{Accessor, Field, Flag, Group, Key, Offer, Scope, Setting, Widget, show};
use crate::values::{self, Port};

pub const GROUP: Group = Group {
    heading: "What to run",
    settings: &[
        COMMAND, NAME, IMAGE, ENTRYPOINT, ENV, WORKDIR, MOUNTS, OUTPUT, PORTS, NETWORK, TRACE,
    ],
};

const COMMAND: Setting = Setting {
    name: "command",
    flag: Offer::Omitted { reason: "the command follows `--`" },
    key: Key::Command,
    field: Offer::As(Field::line("Command", "python train.py").widget(Widget::TextArea).common()),
    scope: Scope::Role(Accessor { show: show_command, reset: |role| role.command.clear() }),
    read: |builder, text| builder.set_shell_line(text),
};

pub(crate) const NAME: Setting = Setting {
    name: "name",
    flag: Offer::As(Flag::value(
        "name",
        "NAME",
        "The job's name. By default, the name of the script or program",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Name", "from the command").common()),
    scope: Scope::Job(Accessor { show: |job| job.name.clone(), reset: |job| job.name.clear() }),
    read: |builder, text| {
        spec::check_name(text.trim())?;
        builder.job.name = text.trim().to_owned();
        Ok(())
    },
};

pub(crate) const IMAGE: Setting = Setting {
    name: "image",
    flag: Offer::As(Flag::value(
        "image",
        "IMAGE",
        "A Docker image. Without one, the job runs the node's own software",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Image", "the node's own software").common()),
    scope: Scope::Role(Accessor {
        show: |role| show::optional(role.image.as_ref()),
        reset: |role| role.image = None,
    }),
    read: |builder, text| {
        spec::check_image(text.trim())?;
        builder.role.image = Some(text.trim().to_owned());
        Ok(())
    },
};

const ENTRYPOINT: Setting = Setting {
    name: "entrypoint",
    flag: Offer::As(Flag::value(
        "entrypoint",
        "PROGRAM",
        "Run this in place of the image's entry point. With `''`, the command runs by itself",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Entry point", "the image's own")),
    scope: Scope::Role(Accessor {
        show: |role| show::optional(role.entrypoint.as_ref()),
        reset: |role| role.entrypoint = None,
    }),
    read: |builder, text| {
        builder.role.entrypoint = Some(text.trim().to_owned());
        Ok(())
    },
};

pub(crate) const ENV: Setting = Setting {
    name: "env",
    flag: Offer::As(
        Flag::value(
            "env",
            "NAME=VALUE",
            "Set a variable. `NAME` alone passes on this shell's value",
        )
        .short('e')
        .repeatable(),
    ),
    key: Key::Variables,
    field: Offer::As(Field::lines("Variables, one on each line", "NAME=VALUE")),
    scope: Scope::Role(Accessor { show: show_variables, reset: |role| role.env.clear() }),
    read: |builder, text| {
        let Some((name, value)) = text.split_once('=') else {
            let error = UserError::new(format!("{} has no value", quoted(text)));
            return Err(error.hint("write `NAME=VALUE`"));
        };
        builder.set_variable(name, value)
    },
};

pub(crate) const WORKDIR: Setting = Setting {
    name: "workdir",
    flag: Offer::As(Flag::value(
        "workdir",
        "PATH",
        "The directory that the job starts in. By default, this one, if it is on the allow-list",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Working directory", "~/project")),
    scope: Scope::Role(Accessor {
        show: |role| show::optional(role.workdir.as_ref().map(|path| path.display())),
        reset: |role| role.workdir = None,
    }),
    read: |builder, text| {
        builder.role.workdir = Some(builder.context.resolve(text.trim())?);
        Ok(())
    },
};

pub(crate) const MOUNTS: Setting = Setting {
    name: "mounts",
    flag: Offer::As(
        Flag::value("mount", "SRC:DST[:ro]", "Mount a directory or file that is on the allow-list")
            .repeatable(),
    ),
    key: Key::List,
    field: Offer::As(Field::lines("Mounts, one on each line", "/data:/data:ro")),
    scope: Scope::Role(Accessor {
        show: |role| show::list(&role.mounts, "\n"),
        reset: |role| role.mounts.clear(),
    }),
    read: |builder, text| builder.add_mount(text.parse()?),
};

const OUTPUT: Setting = Setting {
name: "output",
flag: Offer::As(Flag::value("output", "PATH", "Also write the log to this file on the node; %j is the job's id, %x its name, %t the task").short('o')),
key: Key::Single,
field: Offer::As(Field::line("Also write the log to this file", "~/logs/%j.out")),
scope: Scope::Job(Accessor { show: |job| show::optional(job.output.as_ref().map(|path| path.display())), reset: |job| job.output = None }),
read: |builder, text| {
builder.job.output = Some(builder.context.resolve(text.trim())?);
Ok(())
},
};

const PORTS: Setting = Setting {
    name: "ports",
    flag: Offer::As(
        Flag::value(
            "port",
            "PORT",
            "Forward this port of the job to this machine's loopback, while you are attached",
        )
        .repeatable(),
    ),
    key: Key::List,
    field: Offer::As(Field::line("Ports to forward", "8888")),
    scope: Scope::Job(Accessor {
        show: |job| show::list(&job.ports, ", "),
        reset: |job| job.ports.clear(),
    }),
    read: |builder, text| {
        for Port(port) in values::list(text)? {
            builder.job.ports.insert(port);
        }
        Ok(())
    },
};

const NETWORK: Setting = Setting {
    name: "network",
    flag: Offer::As(Flag::value(
        "network",
        "NETWORK",
        "`private`, which nothing can connect to, or `host`, the node's own [default: `host` for a gang or a Slurm script, otherwise `private`]",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Network", "private or host")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.network),
        reset: |job| job.network = None,
    }),
    read: |builder, text| {
        builder.job.network = Some(text.trim().parse()?);
        Ok(())
    },
};

const TRACE: Setting = Setting {
    name: "trace",
    flag: Offer::As(Flag::switch(
        "trace",
        "Record the job's scheduling and staging in detail, for `remuda trace`",
    )),
    key: Key::Single,
    field: Offer::As(Field::switch("Trace its scheduling and staging")),
    scope: Scope::Job(Accessor {
        show: |job| show::switch(job.trace),
        reset: |job| job.trace = false,
    }),
    read: |builder, text| {
        builder.job.trace = yes_or_no(text.trim())?;
        Ok(())
    },
};

fn show_command(role: &RoleSpec) -> String {
    match &role.command[..] {
        [shell, flag, line] if shell == "/bin/sh" && flag == "-c" => line.clone(),
        words => shell_words::join(words),
    }
}

fn show_variables(role: &RoleSpec) -> String {
    let lines = role.env.iter().map(|(name, value)| format!("{name}={value}"));
    show::list(lines, "\n")
}
