//! Ended attempts and bookings in the history's index, and the usage that they add up to.

use std::{collections::BTreeMap, ops::RangeInclusive};

use remuda_common::{
    api::shares::{Usage, UsageBy, UsageOwner},
    base::{
        ids::{BookingId, JobId},
        time::Timestamp,
    },
};
use remuda_scheduler::{Attempt, UsageRecord};
use rusqlite::{Connection, Row, params, params_from_iter};

use super::{
    index::{IndexError, IndexResult, as_key},
    totals,
};

pub(super) const HOUR_MS: i64 = 3_600_000;
/// One GPU-hour or CPU-hour in the unit of the sums: thousandths of a GPU or a CPU, times milliseconds.
const ONE_HOUR: f64 = 1000.0 * HOUR_MS as f64;
pub(crate) const MAX_ROWS: usize = 200_000;

pub(crate) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS spent (
        ordinal INTEGER PRIMARY KEY, job INTEGER, booking INTEGER, name TEXT, user TEXT, class TEXT,
        from_ms INTEGER NOT NULL, until_ms INTEGER NOT NULL, gpus REAL, cpus REAL,
        preempted INTEGER NOT NULL, task INTEGER, attempt TEXT,
        measured REAL NOT NULL, used REAL NOT NULL);
    CREATE INDEX IF NOT EXISTS spent_by_task ON spent (job, task);
    CREATE INDEX IF NOT EXISTS spent_by_end ON spent (until_ms);
    CREATE TABLE IF NOT EXISTS spent_hourly (
        hour INTEGER, user TEXT, class TEXT, from_ms INTEGER NOT NULL, until_ms INTEGER NOT NULL,
        ordinal INTEGER NOT NULL, gpus REAL, preempted REAL, cpus REAL, measured REAL, used REAL,
        PRIMARY KEY (hour, user, class)) WITHOUT ROWID;
";

/// The period that usage is summed over.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Period {
    pub since: Timestamp,
    pub until: Timestamp,
}

/// The usage that the leader holds, and where that begins.
pub(crate) struct UnrecordedUsage {
    /// The index counts up to this ordinal, even if it has more by now.
    pub after_ordinal: u64,
    pub records: Vec<UsageRecord>,
}

/// The five sums of a row of usage, over rows of `spent` that count for `ms` each.
pub(super) const SUMS: &str = "total(gpus * ms), total(gpus * ms * preempted), total(cpus * ms),
    total(gpus * ms * measured), total(gpus * ms * used)";
/// The part of a row of `spent` that lies between ?1 and ?2.
const OVERLAP: &str = "min(until_ms, ?2) - max(from_ms, ?1)";

/// Adds each row after this ordinal to the hour in which it ended, so that a sum over a long
/// period need not visit each attempt.
pub(super) fn roll_up(index: &Connection, after: i64) -> IndexResult<()> {
    add_to_hours(index, "ordinal > ?1", after)
}

/// Sums one hour again, after some of its rows have stopped counting.
pub(super) fn roll_up_again(index: &Connection, hour: i64) -> IndexResult<()> {
    index.execute("DELETE FROM spent_hourly WHERE hour = ?", [hour])?;
    add_to_hours(index, &format!("until_ms >= ?1 AND until_ms < ?1 + {HOUR_MS}"), hour * HOUR_MS)
}

/// Adds the rows that meet a condition, which has one parameter, to their hours.
fn add_to_hours(index: &Connection, condition: &str, parameter: i64) -> IndexResult<()> {
    let mut statement = index.prepare_cached(&format!(
        "INSERT INTO spent_hourly
         SELECT until_ms / {HOUR_MS}, user, class, min(from_ms), max(until_ms), max(ordinal), {SUMS}
         FROM (SELECT *, until_ms - from_ms AS ms FROM spent WHERE {condition})
         WHERE ms > 0 AND gpus IS NOT NULL GROUP BY 1, 2, 3
         ON CONFLICT DO UPDATE SET from_ms = min(from_ms, excluded.from_ms),
            until_ms = max(until_ms, excluded.until_ms), ordinal = excluded.ordinal,
            gpus = gpus + excluded.gpus, preempted = preempted + excluded.preempted, cpus = cpus + excluded.cpus,
            measured = measured + excluded.measured, used = used + excluded.used"
    ))?;
    statement.execute([parameter])?;
    Ok(())
}

/// The SQL that sums usage from ?1 to ?2, up to ordinal ?3. Whole hours come from `spent_hourly`.
/// An hour that the period cuts into, or that has rows past ?3, is summed attempt by attempt.
fn query(by: UsageBy) -> String {
    let columns = match by {
        UsageBy::User => "NULL, NULL, NULL, user, NULL",
        UsageBy::Class => "NULL, NULL, NULL, NULL, class",
        UsageBy::Job => "job, booking, name, user, class",
    };
    let limit = MAX_ROWS + 1;
    let one_by_one = |rows: &str| {
        format!(
            "SELECT {columns}, {SUMS} FROM (SELECT spent.*, {OVERLAP} AS ms FROM {rows} AND ordinal <= ?3)
             WHERE ms > 0 AND gpus IS NOT NULL GROUP BY 1, 2, 3, 4, 5"
        )
    };
    if by == UsageBy::Job {
        return format!("{} LIMIT {limit}", one_by_one("spent WHERE until_ms > ?1"));
    }
    let in_cut_hours = one_by_one(&format!(
        "hours CROSS JOIN spent WHERE NOT is_whole
         AND until_ms >= hour * {HOUR_MS} AND until_ms < (hour + 1) * {HOUR_MS}"
    ));
    format!(
        "WITH hours AS MATERIALIZED (
            SELECT hour, min(from_ms) >= ?1 AND max(until_ms) <= ?2 AND max(ordinal) <= ?3 AS is_whole
            FROM spent_hourly WHERE hour >= ?1 / {HOUR_MS} GROUP BY hour HAVING min(from_ms) < ?2)
         SELECT {columns}, total(gpus), total(preempted), total(cpus), total(measured), total(used)
         FROM hours CROSS JOIN spent_hourly USING (hour) WHERE is_whole GROUP BY 1, 2, 3, 4, 5
         UNION ALL {in_cut_hours}"
    )
}

/// The SQL that sums the totals from ?1 to ?2. A span that the period cuts into counts in proportion.
fn totals_query(by: UsageBy) -> String {
    let columns = match by {
        UsageBy::User => "user, NULL",
        UsageBy::Class => "NULL, class",
        UsageBy::Job => "user, class",
    };
    format!(
        "SELECT NULL, NULL, NULL, {columns}, total(gpus * part), total(preempted * part),
            total(cpus * part), total(measured * part), total(used * part)
         FROM (SELECT *, 1.0 * ({OVERLAP}) / (until_ms - from_ms) AS part
            FROM usage_totals WHERE until_ms > ?1)
         WHERE part > 0 GROUP BY 4, 5"
    )
}

pub(super) fn add(index: &Connection, spent: &UsageRecord) -> IndexResult<()> {
    let charge = if totals::counts(index, spent.ordinal)? { None } else { spent.charge };
    let UsageOwner { job, booking, name, user, class } = &spent.consumer;
    let [measured, used] = spent.gpu_use();
    let values = params![
        i64::try_from(spent.ordinal)?,
        job.map(as_key),
        booking.map(|booking| booking.0.cast_signed()),
        name,
        user.as_ref().map(ToString::to_string),
        class.as_ref().map(ToString::to_string),
        spent.from.millis(),
        spent.until.millis(),
        charge.map(|charge| charge.gpus.0 as f64),
        charge.map(|charge| charge.cpus.0 as f64),
        spent.was_preempted(),
        spent.attempt.as_ref().map(|attempt| attempt.id.task),
        spent.attempt.as_ref().map(serde_json::to_string).transpose()?,
        measured,
        used,
    ];
    index
        .prepare_cached(
            "INSERT OR REPLACE INTO spent VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        )?
        .execute(values)?;
    Ok(())
}

pub(super) fn attempts(
    index: &Connection,
    job: JobId,
    tasks: RangeInclusive<u32>,
) -> IndexResult<Vec<Attempt>> {
    let mut query =
        index.prepare_cached("SELECT attempt FROM spent WHERE job = ? AND task BETWEEN ? AND ?")?;
    let rows = query.query_map(params![as_key(job), tasks.start(), tasks.end()], |row| {
        row.get::<_, String>(0)
    })?;
    rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
}

fn consumer(row: &Row<'_>) -> IndexResult<UsageOwner> {
    let id = |column| row.get::<_, Option<i64>>(column);
    let text = |column| row.get::<_, Option<String>>(column);
    Ok(UsageOwner {
        job: id(0)?.map(|id| JobId(id.cast_unsigned())),
        booking: id(1)?.map(|id| BookingId(id.cast_unsigned())),
        name: text(2)?,
        user: text(3)?.map(TryInto::try_into).transpose().map_err(IndexError::InvalidName)?,
        class: text(4)?.map(TryInto::try_into).transpose().map_err(IndexError::InvalidName)?,
    })
}

/// Sums up the usage in the index and the usage that the leader still holds.
pub(super) fn usage(
    index: &Connection,
    by: UsageBy,
    Period { since, until }: Period,
    unrecorded: UnrecordedUsage,
) -> IndexResult<Vec<Usage>> {
    let mut sums = BTreeMap::<UsageOwner, [f64; 5]>::new();
    let mut add = |consumer, parts: [f64; 5]| {
        let sum = sums.entry(consumer).or_default();
        for (sum, part) in sum.iter_mut().zip(parts) {
            *sum += part;
        }
    };
    let values = [since.millis(), until.millis(), i64::try_from(unrecorded.after_ordinal)?];
    for (query, values) in [(query(by), &values[..]), (totals_query(by), &values[..2])] {
        let mut query = index.prepare_cached(&query)?;
        let mut rows = query.query(params_from_iter(values))?;
        while let Some(row) = rows.next()? {
            add(consumer(row)?, [row.get(5)?, row.get(6)?, row.get(7)?, row.get(8)?, row.get(9)?]);
        }
    }
    for spent in unrecorded.records {
        let ms = spent.until.min(until).since(spent.from.max(since)).as_millis() as f64;
        let Some(charge) = spent.charge else { continue };
        if ms == 0.0 || totals::counts(index, spent.ordinal)? {
            continue;
        }
        let gpus = charge.gpus.0 as f64 * ms;
        let preempted = f64::from(u8::from(spent.was_preempted()));
        let [measured, used] = spent.gpu_use();
        let consumer = match by {
            UsageBy::User => UsageOwner { user: spent.consumer.user, ..UsageOwner::default() },
            UsageBy::Class => UsageOwner { class: spent.consumer.class, ..UsageOwner::default() },
            UsageBy::Job => spent.consumer,
        };
        let cpus = charge.cpus.0 as f64 * ms;
        add(consumer, [gpus, gpus * preempted, cpus, gpus * measured, gpus * used]);
    }
    let rows = sums.into_iter().map(|(consumer, sums)| {
        let [gpu_hours, preempted_gpu_hours, cpu_hours, measured_gpu_hours, used_gpu_hours] =
            sums.map(|sum| sum / ONE_HOUR);
        Usage {
            consumer,
            gpu_hours,
            preempted_gpu_hours,
            measured_gpu_hours,
            used_gpu_hours,
            cpu_hours,
        }
    });
    Ok(rows.collect())
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use remuda_common::{
        base::units::{Cpus, Gpus},
        node::resources::Resources,
    };

    use super::*;

    #[test]
    fn hourly_sums_agree_with_those_of_each_attempt_for_any_period() {
        let index = Connection::open_in_memory().unwrap();
        let mut random = rand_pcg::Pcg32::seed_from_u64(1);
        index.execute_batch(&[SCHEMA, totals::SCHEMA].concat()).unwrap();
        let minute = |number: i64| Timestamp::from_millis(number * 60_000);
        let all: Vec<_> = (1..=300)
            .map(|ordinal: i64| {
                let until = 600 + 2 * ordinal;
                let longest = if ordinal % 50 == 0 { 600 } else { 20 };
                let name = |prefix, count| format!("{prefix}{}", ordinal % count);
                UsageRecord {
                    ordinal: ordinal.unsigned_abs(),
                    consumer: UsageOwner {
                        user: Some(name("user", 3).parse().unwrap()),
                        class: Some(name("class", 2).parse().unwrap()),
                        ..UsageOwner::default()
                    },
                    from: minute(until - random.random_range(0..longest)),
                    until: minute(until),
                    charge: (ordinal % 7 != 0).then(|| Resources {
                        gpus: Gpus(random.random_range(0..4000)),
                        cpus: Cpus(500),
                        ..Resources::default()
                    }),
                    attempt: None,
                }
            })
            .collect();
        for record in all.chunks(7) {
            for spent in record {
                add(&index, spent).unwrap();
            }
            roll_up(&index, record[0].ordinal.cast_signed() - 1).unwrap();
        }
        for turn in 0..200 {
            let mut period = [(); 2].map(|()| minute(20 * random.random_range(0..70)));
            period.sort();
            let period = Period { since: period[0], until: period[1] };
            let by = [UsageBy::User, UsageBy::Class][turn % 2];
            let recorded = 101 + turn;
            let sum = |recorded: usize| {
                let rest = UnrecordedUsage {
                    after_ordinal: recorded as u64,
                    records: all[recorded..].to_vec(),
                };
                serde_json::to_value(usage(&index, by, period, rest).unwrap()).unwrap()
            };
            assert_eq!(sum(recorded), sum(0), "{period:?}");
        }
    }
}
