//! Sums of usage that are kept for good. Everything here blocks.
//!
//! The history's stream drops old records, and the index is pruned. So the leader sums the index's
//! rows of usage into batches, each for a range of ordinals, and appends those to a stream that
//! drops nothing. An index counts a range from its own rows while it has them all, and from the
//! batch's sums after that. It never counts both.

use remuda_common::base::time::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::{
    accounting::{self, HOUR_MS, SUMS},
    index::IndexResult,
};

const ROWS_PER_BATCH: u32 = 1000;

/// `is_summed` is set once a batch's sums are in `usage_totals`, and its rows no longer count.
/// `is_pruned` is set once its rows are deleted. A damaged batch has no range.
pub(super) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS usage_batches (
        sequence INTEGER PRIMARY KEY, first INTEGER, last INTEGER, until_ms INTEGER, written_ms INTEGER,
        is_summed INTEGER NOT NULL, is_pruned INTEGER NOT NULL);
    CREATE INDEX IF NOT EXISTS usage_batches_by_first ON usage_batches (first);
    CREATE INDEX IF NOT EXISTS usage_batches_by_last ON usage_batches (last);
    CREATE INDEX IF NOT EXISTS usage_batches_to_prune ON usage_batches (until_ms) WHERE NOT is_pruned;
    CREATE TABLE IF NOT EXISTS usage_totals (
        user TEXT, class TEXT, from_ms INTEGER NOT NULL, until_ms INTEGER NOT NULL,
        gpus REAL, preempted REAL, cpus REAL, measured REAL, used REAL);
    CREATE INDEX IF NOT EXISTS usage_totals_by_end ON usage_totals (until_ms);
";

/// The attempts of one user and class that began in the same hour, and ended in the same hour.
#[derive(Serialize, Deserialize)]
struct Span {
    user: Option<String>,
    class: Option<String>,
    from_ms: i64,
    until_ms: i64,
    /// In the order and the units of [`SUMS`].
    sums: [f64; 5],
}

/// A range of ordinals, with both ends.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Ordinals {
    first: i64,
    last: i64,
}

/// One record of the stream of totals.
#[derive(Serialize, Deserialize)]
pub(super) struct Batch {
    ordinals: Ordinals,
    /// The number of charged rows that the spans sum.
    rows: i64,
    /// When the last of the range's attempts ended.
    until_ms: i64,
    written_at: Timestamp,
    spans: Vec<Span>,
}

/// The sequence of the last batch that the index has read.
pub(super) fn last_sequence(index: &Connection) -> IndexResult<u64> {
    let query = "SELECT coalesce(max(sequence), 0) FROM usage_batches";
    Ok(index.query_row(query, [], |row| row.get::<_, i64>(0))?.unsigned_abs())
}

/// The time by the leader's clock at which the last batch was written.
pub(super) fn last_written_at(index: &Connection) -> IndexResult<Option<Timestamp>> {
    let query = "SELECT written_ms FROM usage_batches ORDER BY sequence DESC LIMIT 1";
    let written_ms = index.query_row(query, [], |row| row.get::<_, Option<i64>>(0)).optional()?;
    Ok(written_ms.flatten().map(Timestamp::from_millis))
}

/// Whether the usage with this ordinal is counted in the totals.
pub(super) fn counts(index: &Connection, ordinal: u64) -> IndexResult<bool> {
    let Ok(ordinal) = i64::try_from(ordinal) else { return Ok(false) };
    let mut query = index.prepare_cached(
        "SELECT first <= ?1 AND is_summed FROM usage_batches WHERE last >= ?1 ORDER BY last LIMIT 1",
    )?;
    Ok(query.query_row([ordinal], |row| row.get(0)).optional()?.unwrap_or(false))
}

fn charged_rows(index: &Connection, Ordinals { first, last }: Ordinals) -> IndexResult<i64> {
    let query = "SELECT count(gpus) FROM spent WHERE ordinal BETWEEN ? AND ?";
    Ok(index.prepare_cached(query)?.query_row([first, last], |row| row.get(0))?)
}

fn spans(index: &Connection, Ordinals { first, last }: Ordinals) -> IndexResult<Vec<Span>> {
    let mut query = index.prepare_cached(&format!(
        "SELECT user, class, min(from_ms), max(until_ms), {SUMS}
         FROM (SELECT *, until_ms - from_ms AS ms FROM spent WHERE ordinal BETWEEN ? AND ?)
         WHERE ms > 0 AND gpus IS NOT NULL
         GROUP BY user, class, from_ms / {HOUR_MS}, until_ms / {HOUR_MS}"
    ))?;
    let spans = query.query_map([first, last], |row| {
        Ok(Span {
            user: row.get(0)?,
            class: row.get(1)?,
            from_ms: row.get(2)?,
            until_ms: row.get(3)?,
            sums: [row.get(4)?, row.get(5)?, row.get(6)?, row.get(7)?, row.get(8)?],
        })
    })?;
    Ok(spans.collect::<Result<_, _>>()?)
}

/// A batch for some of the rows that no batch has yet, if there are any. Those may also come before
/// the first batch, if another head with a shorter index has led.
pub(super) fn next_batch(index: &Connection, now: Timestamp) -> IndexResult<Option<Batch>> {
    for unsummed in [
        "ordinal > (SELECT coalesce(max(last), 0) FROM usage_batches) ORDER BY ordinal",
        "ordinal < (SELECT min(first) FROM usage_batches) ORDER BY ordinal DESC",
    ] {
        let query = format!(
            "SELECT min(ordinal), max(ordinal), max(until_ms)
             FROM (SELECT ordinal, until_ms FROM spent WHERE {unsummed} LIMIT {ROWS_PER_BATCH})"
        );
        let found: (Option<i64>, Option<i64>, Option<i64>) =
            index.query_row(&query, [], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
        if let (Some(first), Some(last), Some(until_ms)) = found {
            let ordinals = Ordinals { first, last };
            let rows = charged_rows(index, ordinals)?;
            let spans = spans(index, ordinals)?;
            return Ok(Some(Batch { ordinals, rows, until_ms, written_at: now, spans }));
        }
    }
    Ok(None)
}

/// Takes in one record of the stream, which is `None` if it is damaged. The index must have read the
/// history's stream since the record was written.
pub(super) fn add_batch(
    index: &mut Connection,
    sequence: u64,
    batch: Option<Batch>,
) -> IndexResult<()> {
    let sequence = i64::try_from(sequence)?;
    let transaction = index.transaction()?;
    match batch {
        // A batch that was damaged on another head may have been written again.
        Some(batch) if !overlaps_a_batch(&transaction, batch.ordinals)? => {
            let Batch { ordinals, rows, until_ms, written_at, spans } = batch;
            let lacks_rows = charged_rows(&transaction, ordinals)? < rows;
            if lacks_rows {
                replace_rows(&transaction, ordinals, spans)?;
            }
            let Ordinals { first, last } = ordinals;
            transaction.execute(
                "INSERT INTO usage_batches VALUES (?, ?, ?, ?, ?, ?, 0)",
                params![sequence, first, last, until_ms, written_at.millis(), lacks_rows],
            )?;
        }
        _ => {
            let insert = "INSERT INTO usage_batches VALUES (?, NULL, NULL, NULL, NULL, 0, 1)";
            transaction.execute(insert, [sequence])?;
        }
    }
    Ok(transaction.commit()?)
}

fn overlaps_a_batch(index: &Connection, Ordinals { first, last }: Ordinals) -> IndexResult<bool> {
    let query = "SELECT first <= ? FROM usage_batches WHERE last >= ? ORDER BY last LIMIT 1";
    Ok(index.query_row(query, [last, first], |row| row.get(0)).optional()?.unwrap_or(false))
}

/// Makes the spans count in place of a range's rows. The rows stay, since they also hold attempts.
fn replace_rows(index: &Connection, ordinals: Ordinals, spans: Vec<Span>) -> IndexResult<()> {
    for Span { user, class, from_ms, until_ms, sums } in spans {
        let [gpus, preempted, cpus, measured, used] = sums;
        index
            .prepare_cached("INSERT INTO usage_totals VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?
            .execute(params![
                user, class, from_ms, until_ms, gpus, preempted, cpus, measured, used
            ])?;
    }
    let range = [ordinals.first, ordinals.last];
    let mut query = index.prepare_cached(&format!(
        "SELECT DISTINCT until_ms / {HOUR_MS} FROM spent WHERE ordinal BETWEEN ? AND ?"
    ))?;
    let hours = query.query_map(range, |row| row.get(0))?.collect::<Result<Vec<i64>, _>>()?;
    index.execute("UPDATE spent SET gpus = NULL WHERE ordinal BETWEEN ? AND ?", range)?;
    for hour in hours {
        accounting::roll_up_again(index, hour)?;
    }
    Ok(())
}

/// Deletes the rows of one batch whose attempts all ended before `cutoff`, and keeps their sums.
/// Returns whether there was such a batch.
pub(super) fn prune_batch(index: &mut Connection, cutoff: Timestamp) -> IndexResult<bool> {
    let transaction = index.transaction()?;
    let oldest = transaction.query_row(
        "SELECT sequence, first, last, is_summed FROM usage_batches
         WHERE NOT is_pruned AND until_ms < ? ORDER BY until_ms LIMIT 1",
        [cutoff.millis()],
        |row| {
            let ordinals = Ordinals { first: row.get(1)?, last: row.get(2)? };
            Ok((row.get::<_, i64>(0)?, ordinals, row.get::<_, bool>(3)?))
        },
    );
    let Some((sequence, ordinals, is_summed)) = oldest.optional()? else { return Ok(false) };
    if !is_summed {
        replace_rows(&transaction, ordinals, spans(&transaction, ordinals)?)?;
    }
    let range = [ordinals.first, ordinals.last];
    transaction.execute("DELETE FROM spent WHERE ordinal BETWEEN ? AND ?", range)?;
    let update = "UPDATE usage_batches SET is_summed = 1, is_pruned = 1 WHERE sequence = ?";
    transaction.execute(update, [sequence])?;
    transaction.commit()?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use std::ops::RangeInclusive;

    use remuda_common::{
        api::shares::{UsageBy, UsageOwner},
        base::units::Gpus,
        node::resources::Resources,
    };
    use remuda_scheduler::UsageRecord;

    use super::*;
    use crate::history::accounting::{Period, UnrecordedUsage};

    const NOW: Timestamp = Timestamp::from_millis(0);

    fn hour(number: i64) -> Timestamp {
        Timestamp::from_millis(number * HOUR_MS)
    }

    /// Attempt N holds one GPU from hour N to hour N + 2.
    fn add_attempts(index: &Connection, ordinals: RangeInclusive<i64>) {
        for ordinal in ordinals {
            let record = UsageRecord {
                ordinal: ordinal.unsigned_abs(),
                consumer: UsageOwner {
                    user: Some("ann".parse().unwrap()),
                    class: Some("default".parse().unwrap()),
                    ..UsageOwner::default()
                },
                from: hour(ordinal),
                until: hour(ordinal + 2),
                charge: Some(Resources { gpus: Gpus::whole(1), ..Resources::default() }),
                attempt: None,
            };
            accounting::add(index, &record).unwrap();
            accounting::roll_up_again(index, ordinal + 2).unwrap();
        }
    }

    fn index_with(ordinals: RangeInclusive<i64>) -> Connection {
        let index = Connection::open_in_memory().unwrap();
        index.execute_batch(&[accounting::SCHEMA, SCHEMA].concat()).unwrap();
        add_attempts(&index, ordinals);
        index
    }

    /// Reads the stream's new batches, and appends those that the index can add, as a leader does.
    fn lead(index: &mut Connection, stream: &mut Vec<String>) {
        loop {
            for sequence in last_sequence(index).unwrap() + 1..=stream.len() as u64 {
                let batch = serde_json::from_str(&stream[sequence as usize - 1]).unwrap();
                add_batch(index, sequence, Some(batch)).unwrap();
            }
            let Some(batch) = next_batch(index, NOW).unwrap() else { return };
            stream.push(serde_json::to_string(&batch).unwrap());
        }
    }

    #[track_caller]
    fn assert_totals_are_whole(index: &Connection) {
        for (since, until, expected) in [(0, 9999, 5000.0), (100, 1600, 3000.0)] {
            for by in [UsageBy::User, UsageBy::Class, UsageBy::Job] {
                let period = Period { since: hour(since), until: hour(until) };
                let none = UnrecordedUsage { after_ordinal: 2500, records: Vec::new() };
                let rows = accounting::usage(index, by, period, none).unwrap();
                assert_eq!(rows.iter().map(|row| row.gpu_hours).sum::<f64>(), expected, "{by}");
            }
        }
    }

    #[test]
    fn totals_neither_shrink_nor_double_whatever_an_index_has_seen() {
        let mut stream = Vec::new();
        let mut short = index_with(1200..=2500);
        lead(&mut short, &mut stream);
        let mut whole = index_with(1..=2500);
        lead(&mut whole, &mut stream);
        lead(&mut short, &mut stream);
        let mut rebuilt = index_with(2300..=2500);
        lead(&mut rebuilt, &mut stream);
        // The journal can bring back attempts that the totals count already.
        add_attempts(&rebuilt, 2000..=2299);
        assert_eq!(stream.len(), 4);

        for mut index in [whole, short, rebuilt] {
            assert_totals_are_whole(&index);
            while prune_batch(&mut index, hour(2300)).unwrap() {}
            let oldest = index.query_row("SELECT min(ordinal) FROM spent", [], |row| row.get(0));
            assert_eq!(oldest.ok(), Some(2200_i64));
            assert_totals_are_whole(&index);
        }
    }
}
