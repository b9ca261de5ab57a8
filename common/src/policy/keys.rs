//! The keys of a policy. Reading, setting and showing a policy all use this one list.
//!
//! To add a key, add a field to its struct, and name the field in the struct's `table!` below. The
//! code does not compile until you do. A new type of value also needs a [`Field`] implementation.

use std::collections::BTreeMap;

use super::{
    Access, AllotmentOverrides, Brakes, Class, Health, Idle, Packing, Policy, Pool, Scores,
    UserSettings, field::Field,
};
use crate::{
    base::error::{UserError, closest, quoted},
    node::resources::Resources,
};

/// What a key refers to: a value, or a nested table.
pub(super) enum Entry<'a> {
    Field(&'a mut dyn Field),
    Table(&'a mut dyn Table),
}

/// A part of the policy that has keys.
pub(super) trait Table {
    /// Every key with its entry, in the order in which they are shown.
    fn entries(&mut self) -> Vec<(String, Entry<'_>)>;

    /// Called once the values of these keys have been read, for defaults that depend on them.
    fn on_stated(&mut self, _keys: &[String]) {}

    /// Looks up `key`, ignoring case and accepting `-` or a space for `_`. Returns the key's proper
    /// spelling with its entry. With `may_add`, an unknown pool, class or user is created.
    fn entry(&mut self, key: &str, _may_add: bool) -> Result<(String, Entry<'_>), UserError> {
        let normalised = key.trim().to_lowercase().replace(['-', ' '], "_");
        let mut entries = self.entries();
        match entries.iter().position(|(name, _)| *name == normalised) {
            Some(position) => Ok(entries.swap_remove(position)),
            None => Err(unknown("key", key, entries.iter().map(|(name, _)| name.as_str()))),
        }
    }
}

/// The error for a name that is not among `known`. The hint suggests the closest one.
pub(super) fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl Iterator<Item = &'a str>,
) -> UserError {
    let known: Vec<&str> = known.collect();
    let suggestion = match closest(name, known.iter().copied()) {
        Some(closest) => format!("did you mean `{closest}`? "),
        None => String::new(),
    };
    UserError::new(format!("unknown {what} {}", quoted(name)))
        .hint(format!("{suggestion}There are: {}", known.join(", ")))
}

/// Implements [`Table`] for a struct. Each field becomes a key of the same name: `values` lists the
/// fields that implement [`Field`], and `tables` lists the nested tables.
macro_rules! table {
    ($type:ty { values: [$($value:ident),*] $(, tables: [$($table:ident),*])? } $(, on_stated: $hook:path)?) => {
        impl Table for $type {
            fn entries(&mut self) -> Vec<(String, Entry<'_>)> {
                // This pattern has no `..`, so that a field with no key fails to compile. If the
                // compiler suggests `..` here, add the new field to its `table!` instead.
                let Self { $($value,)* $($($table,)*)? } = self;
                vec![
                    $((stringify!($value).to_owned(), Entry::Field($value)),)*
                    $($((stringify!($table).to_owned(), Entry::Table($table)),)*)?
                ]
            }

            $(fn on_stated(&mut self, keys: &[String]) {
                $hook(self, keys);
            })?
        }
    };
}

table!(Policy {
    values: [
        order,
        placement,
        paused,
        backfill,
        reservations,
        patience,
        preempt,
        min_run,
        half_life,
        default_class,
        proportional_allotments,
        webhook_hosts
    ],
    tables: [access, allotment, scores, health, pools, classes, users]
});
table!(Access { values: [viewers, users, operators, admins, show_commands] });
table!(Pool { values: [parent, nodes, labels, quantum] });
table!(Class {
    values: [
        policy,
        pool,
        other_pools,
        priority,
        weight,
        users,
        default_time,
        max_time,
        max_grace,
        max_opportunistic_grace,
        max_ahead,
        enforce_memory,
        queue_jumping,
        allow_opportunistic,
        keep_percent,
        default_shell_time,
        max_shell_time,
        partitions,
        accounts,
        qos,
        scripts_use_host_network
    ],
    tables: [quota, allotment, brakes, packing, idle]
});
table!(Scores {
    values: [
        learn,
        choice,
        success,
        node_fault,
        refused_connection,
        timeout,
        slow_start,
        slow_after,
        in_flight,
        cached,
        half_life,
        throttle,
        back_off_base,
        longest_back_off,
        most_starts,
        most_transfers
    ]
});
table!(Health {
    values: [quarantine_xids, fail_job_xids, ignore_xids, most_quarantined_percent, hold_after]
});
table!(Packing { values: [by_use, under_percent, overlap] });
table!(Idle { values: [warn_after, stop_after, below_percent] });
table!(
    // `always` comes last, because setting an earlier key can turn it on.
    Brakes { values: [initial_cap, prove_after, doubling, predict, fudge, always] },
    on_stated: Brakes::apply_if_turned_on
);
table!(Resources { values: [gpus, gpu_memory, cpus, memory] });
table!(AllotmentOverrides { values: [gpus, gpu_memory, cpus, memory] });
table!(UserSettings { values: [class], tables: [allotment] });

/// The tables whose keys are names that the admin chooses: pools, classes and users.
impl<Name, T> Table for BTreeMap<Name, T>
where
    Name: Ord + ToString + std::str::FromStr<Err = UserError>,
    T: Table + Default,
{
    fn entries(&mut self) -> Vec<(String, Entry<'_>)> {
        self.iter_mut().map(|(name, table)| (name.to_string(), Entry::Table(table))).collect()
    }

    fn entry(&mut self, key: &str, may_add: bool) -> Result<(String, Entry<'_>), UserError> {
        let name: Name = key.parse()?;
        if !may_add && !self.contains_key(&name) {
            let known: Vec<String> = self.keys().map(ToString::to_string).collect();
            return Err(unknown("name", key, known.iter().map(String::as_str)));
        }
        Ok((key.to_owned(), Entry::Table(self.entry(name).or_default())))
    }
}
