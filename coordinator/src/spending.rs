//! Ended attempts and bookings in the history's index, and the usage that they add up to.

use std::{collections::BTreeMap, ops::RangeInclusive};

use remuda_common::{
    ids::{BookingId, JobId},
    shares::{Consumer, Usage, UsageBy},
    time::Timestamp,
};
use remuda_scheduler::{Attempt, Spent};
use rusqlite::{Connection, Row, params};

use crate::history::as_key;

/// Thousandths of a GPU or a CPU, times milliseconds.
const ONE_HOUR: f64 = 1000.0 * 3_600_000.0;
pub(crate) const MOST_ROWS: usize = 200_000;

pub(crate) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS spent (
        ordinal INTEGER PRIMARY KEY, job INTEGER, booking INTEGER, name TEXT, user TEXT, class TEXT,
        from_ms INTEGER NOT NULL, until_ms INTEGER NOT NULL, gpus REAL, cpus REAL,
        preempted INTEGER NOT NULL, task INTEGER, attempt TEXT,
        measured REAL NOT NULL, used REAL NOT NULL);
    CREATE INDEX IF NOT EXISTS spent_by_task ON spent (job, task);
    CREATE INDEX IF NOT EXISTS spent_by_end ON spent (until_ms);
";

pub(crate) fn add(index: &Connection, spent: &Spent) -> anyhow::Result<()> {
    let Consumer { job, booking, name, user, class } = &spent.consumer;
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
        spent.charge.map(|charge| charge.gpus.0 as f64),
        spent.charge.map(|charge| charge.cpus.0 as f64),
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

pub(crate) fn attempts(
    index: &Connection,
    job: JobId,
    tasks: RangeInclusive<u32>,
) -> anyhow::Result<Vec<Attempt>> {
    let mut query =
        index.prepare_cached("SELECT attempt FROM spent WHERE job = ? AND task BETWEEN ? AND ?")?;
    let rows = query.query_map(params![as_key(job), tasks.start(), tasks.end()], |row| {
        row.get::<_, String>(0)
    })?;
    rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
}

fn consumer(row: &Row<'_>) -> anyhow::Result<Consumer> {
    let (id, text) =
        (|column| row.get::<_, Option<i64>>(column), |column| row.get::<_, Option<String>>(column));
    Ok(Consumer {
        job: id(0)?.map(|id| JobId(id.cast_unsigned())),
        booking: id(1)?.map(|id| BookingId(id.cast_unsigned())),
        name: text(2)?,
        user: text(3)?.map(TryInto::try_into).transpose()?,
        class: text(4)?.map(TryInto::try_into).transpose()?,
    })
}

/// The index gives all up to the ordinal `recorded`, and `rest` is the remainder. It stops one row
/// past [`MOST_ROWS`].
pub(crate) fn usage(
    index: &Connection,
    by: UsageBy,
    [since, until]: [Timestamp; 2],
    (recorded, rest): (u64, Vec<Spent>),
) -> anyhow::Result<Vec<Usage>> {
    let columns = match by {
        UsageBy::User => "NULL, NULL, NULL, user, NULL",
        UsageBy::Class => "NULL, NULL, NULL, NULL, class",
        UsageBy::Job => "job, booking, name, user, class",
    };
    let mut query = index.prepare_cached(&format!(
        "SELECT {columns}, total(gpus * ms), total(gpus * ms * preempted), total(cpus * ms),
                total(gpus * ms * measured), total(gpus * ms * used)
         FROM (SELECT *, min(until_ms, ?2) - max(from_ms, ?1) AS ms FROM spent WHERE until_ms > ?1 AND ordinal <= ?3)
         WHERE ms > 0 AND gpus IS NOT NULL GROUP BY 1, 2, 3, 4, 5 LIMIT {}",
        MOST_ROWS + 1
    ))?;
    let mut rows =
        query.query(params![since.millis(), until.millis(), i64::try_from(recorded)?])?;
    let mut sums = BTreeMap::<Consumer, [f64; 5]>::new();
    while let Some(row) = rows.next()? {
        sums.insert(
            consumer(row)?,
            [row.get(5)?, row.get(6)?, row.get(7)?, row.get(8)?, row.get(9)?],
        );
    }
    for spent in rest {
        let ms = spent.until.min(until).since(spent.from.max(since)).as_millis() as f64;
        let Some(charge) = spent.charge.filter(|_| ms > 0.0) else { continue };
        let (gpus, preempted) =
            (charge.gpus.0 as f64 * ms, f64::from(u8::from(spent.was_preempted())));
        let [measured, used] = spent.gpu_use();
        let sum = sums.entry(match by {
            UsageBy::User => Consumer { user: spent.consumer.user, ..Consumer::default() },
            UsageBy::Class => Consumer { class: spent.consumer.class, ..Consumer::default() },
            UsageBy::Job => spent.consumer,
        });
        let parts =
            [gpus, gpus * preempted, charge.cpus.0 as f64 * ms, gpus * measured, gpus * used];
        sum.or_default().iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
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
