//! The settings for when a job starts, how long it runs, and how it is stopped.

use remuda_common::{
    base::{signal::Signal, time::Timestamp, units::yes_or_no},
    job::spec::{self, DEFAULT_GRACE},
};

use super::{Accessor, Field, Flag, Group, Key, Offer, Scope, Setting, Widget, show};

pub const GROUP: Group = Group {
    heading: "Queue and time",
    settings: &[
        CLASS,
        TIME,
        POOL,
        BOOKING,
        PRIORITY,
        DEADLINE,
        OPPORTUNISTIC,
        NO_PREEMPT,
        SIGNAL,
        GRACE,
    ],
};

const CLASS: Setting = Setting {
    name: "class",
    flag: Offer::As(Flag::value(
        "class",
        "CLASS",
        "The class to run in. By default, your usual one. `remuda classes` lists them",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Class", "").widget(Widget::Classes).common()),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.class.as_ref()),
        reset: |job| job.class = None,
    }),
    read: |builder, text| {
        builder.job.class = Some(text.trim().parse()?);
        Ok(())
    },
};

const TIME: Setting = Setting {
    name: "time",
    flag: Offer::As(
        Flag::value(
            "time",
            "DURATION",
            "A time limit, such as `90m` or `2d`. By default, the class's, if it has one",
        )
        .allow_hyphen(),
    ),
    key: Key::Single,
    field: Offer::As(Field::line("Time limit", "12h").common()),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.time_limit.as_ref()),
        reset: |job| job.time_limit = None,
    }),
    read: |builder, text| {
        builder.job.time_limit = Some(spec::check_time(text.parse()?)?);
        Ok(())
    },
};

const POOL: Setting = Setting {
    name: "pool",
    flag: Offer::As(Flag::value(
        "pool",
        "POOL",
        "A pool of nodes that the class permits. By default, the class's own",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Pool", "the class's own")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.pool.as_ref()),
        reset: |job| job.pool = None,
    }),
    read: |builder, text| {
        builder.job.pool = Some(text.trim().parse()?);
        Ok(())
    },
};

pub(crate) const BOOKING: Setting = Setting {
    name: "booking",
    flag: Offer::As(
        Flag::value("booking", "ID", "Run on the nodes of this booking, from `remuda reserve`")
            .alias("reservation"),
    ),
    key: Key::Single,
    field: Offer::As(Field::line("Booking", "its id")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.booking.as_ref()),
        reset: |job| job.booking = None,
    }),
    read: |builder, text| {
        builder.job.booking = Some(text.trim().parse()?);
        Ok(())
    },
};

const PRIORITY: Setting = Setting {
    name: "priority",
    flag: Offer::As(
        Flag::value(
            "priority",
            "N",
            "Higher goes first among your jobs; one point is worth a day of waiting. By default, 0",
        )
        .allow_hyphen(),
    ),
    key: Key::Single,
    field: Offer::As(Field::line("Priority", "0")),
    scope: Scope::Job(Accessor {
        show: |job| show::unless_default(job.priority, 0),
        reset: |job| job.priority = 0,
    }),
    read: |builder, text| {
        builder.job.priority = spec::priority(text.trim())?;
        Ok(())
    },
};

const DEADLINE: Setting = Setting {
    name: "deadline",
    flag: Offer::As(Flag::value(
        "deadline",
        "WHEN",
        "When the job should have finished: `36h` from now, or `2031-05-17 09:00`",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Deadline", "36h")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.deadline.map(|at| format!("{at:#}"))),
        reset: |job| job.deadline = None,
    }),
    read: |builder, text| {
        let context = &builder.context;
        builder.job.deadline = Some(Timestamp::typed(text, context.now, &context.zone)?);
        Ok(())
    },
};

const OPPORTUNISTIC: Setting = Setting {
    name: "opportunistic",
    flag: Offer::As(Flag::switch(
        "opportunistic",
        "Use only idle capacity, count against no share, and be the first to be preempted",
    )),
    key: Key::Single,
    field: Offer::As(Field::switch("Use only idle capacity")),
    scope: Scope::Job(Accessor {
        show: |job| show::switch(job.opportunistic),
        reset: |job| job.opportunistic = false,
    }),
    read: |builder, text| {
        builder.job.opportunistic = yes_or_no(text.trim())?;
        Ok(())
    },
};

const NO_PREEMPT: Setting = Setting {
    name: "no_preempt",
    flag: Offer::As(Flag::switch(
        "no-preempt",
        "Never be preempted. This needs an allotment, and counts against it",
    )),
    key: Key::Single,
    field: Offer::As(Field::switch("Never be preempted")),
    scope: Scope::Job(Accessor {
        show: |job| show::switch(job.no_preempt),
        reset: |job| job.no_preempt = false,
    }),
    read: |builder, text| {
        builder.job.no_preempt = yes_or_no(text.trim())?;
        Ok(())
    },
};

const SIGNAL: Setting = Setting {
    name: "signal",
    flag: Offer::As(Flag::value(
        "signal",
        "SIGNAL",
        "The signal at a preemption or the time limit: TERM (the default), INT, HUP, QUIT, USR1 or USR2",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Signal to stop it", "TERM")),
    scope: Scope::Job(Accessor {
        show: |job| show::unless_default(job.signal, Signal::Term),
        reset: |job| job.signal = Signal::Term,
    }),
    read: |builder, text| {
        let name = text.trim().to_uppercase();
        builder.job.signal = name.trim_start_matches("SIG").parse()?;
        Ok(())
    },
};

const GRACE: Setting = Setting {
    name: "grace",
    flag: Offer::As(
        Flag::value(
            "grace",
            "DURATION",
            "The time between that signal and SIGKILL. By default, 30s",
        )
        .allow_hyphen(),
    ),
    key: Key::Single,
    field: Offer::As(Field::line("Time from the signal to SIGKILL", "30s")),
    scope: Scope::Job(Accessor {
        show: |job| show::unless_default(job.grace, DEFAULT_GRACE),
        reset: |job| job.grace = DEFAULT_GRACE,
    }),
    read: |builder, text| {
        builder.job.grace = spec::check_grace(text.parse()?)?;
        Ok(())
    },
};
