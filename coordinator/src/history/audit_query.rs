//! Finds entries of the audit log in the index.

use std::sync::Arc;

use futures_util::{Stream, stream};
use remuda_common::{
    api::audit::{AuditEntry, AuditFilter},
    base::time::Timestamp,
};
use rusqlite::{Connection, OptionalExtension, params};

use super::{History, index::IndexResult};

/// An export reads this many entries at a time.
const ENTRIES_PER_READ: u32 = 1000;
/// Selects the entries from time ?1 to time ?2, of caller ?3 and with outcome ?4 if those are given.
const MATCHING: &str = "FROM audit WHERE time BETWEEN ?1 AND ?2
    AND (?3 IS NULL OR who = ?3) AND (?4 IS NULL OR refused = ?4)";

fn since(filter: &AuditFilter) -> i64 {
    filter.since.map_or(0, Timestamp::millis)
}

fn until(filter: &AuditFilter) -> i64 {
    filter.until.map_or(i64::MAX, Timestamp::millis)
}

/// The latest `limit` entries that pass the filter, oldest first.
pub(super) fn latest(
    index: &Connection,
    filter: AuditFilter,
    limit: usize,
) -> IndexResult<Vec<AuditEntry>> {
    let mut query = index.prepare_cached(&format!(
        "SELECT entry {MATCHING} ORDER BY time DESC, rowid DESC LIMIT ?5"
    ))?;
    let values =
        params![since(&filter), until(&filter), filter.who, filter.refused, i64::try_from(limit)?];
    let mut entries = Vec::new();
    for json in query.query_map(values, |row| row.get::<_, String>(0))? {
        entries.push(serde_json::from_str(&json?)?);
    }
    entries.reverse();
    Ok(entries)
}

/// How far an export has got. Entries are in the order of their time, and then of their row.
struct Export {
    filter: AuditFilter,
    /// The time and the row of the entry that the export continues after.
    after: (i64, i64),
    /// Rows that are added during the export are left out, so that it ends.
    last_row: i64,
}

impl Export {
    fn begin(index: &Connection, filter: AuditFilter) -> IndexResult<Self> {
        let last_row =
            index.query_row("SELECT coalesce(max(rowid), 0) FROM audit", [], |row| row.get(0))?;
        let mut after = (since(&filter), 0);
        if let Some(limit) = filter.limit.and_then(|limit| i64::try_from(limit).ok()) {
            let query = format!(
                "SELECT time, rowid {MATCHING} ORDER BY time DESC, rowid DESC LIMIT 1 OFFSET ?5"
            );
            let values = params![since(&filter), until(&filter), filter.who, filter.refused, limit];
            let before_first =
                index.query_row(&query, values, |row| Ok((row.get(0)?, row.get(1)?)));
            after = before_first.optional()?.unwrap_or(after);
        }
        Ok(Self { filter, after, last_row })
    }

    /// The next entries, one to a line. At the end there are none.
    fn next_lines(&mut self, index: &Connection) -> IndexResult<String> {
        let mut query = index.prepare_cached(&format!(
            "SELECT time, rowid, entry {MATCHING} AND (time > ?1 OR rowid > ?5) AND +rowid <= ?6
             ORDER BY time, rowid LIMIT {ENTRIES_PER_READ}"
        ))?;
        let (time, row) = self.after;
        let filter = &self.filter;
        let mut rows = query.query(params![
            time,
            until(filter),
            filter.who,
            filter.refused,
            row,
            self.last_row
        ])?;
        let mut lines = String::new();
        while let Some(row) = rows.next()? {
            self.after = (row.get(0)?, row.get(1)?);
            lines += &row.get::<_, String>(2)?;
            lines.push('\n');
        }
        Ok(lines)
    }
}

/// Yields the entries that pass the filter as lines of JSON, oldest first and a few at a time.
pub(crate) async fn export(
    history: Arc<History>,
    filter: AuditFilter,
) -> anyhow::Result<impl Stream<Item = anyhow::Result<String>> + Send> {
    let export = history.with_index(move |index| Export::begin(index, filter)).await?;
    Ok(stream::try_unfold((history, export), |(history, mut export)| async move {
        let read = history.with_index(move |index| Ok((export.next_lines(index)?, export)));
        let (lines, export) = read.await?;
        anyhow::Ok((!lines.is_empty()).then_some((lines, (history, export))))
    }))
}

#[cfg(test)]
#[test]
fn an_export_has_each_entry_once_though_many_share_a_time() {
    let index = Connection::open_in_memory().unwrap();
    index.execute_batch(super::audit::SCHEMA).unwrap();
    for number in 0..2500 {
        let insert = "INSERT INTO audit VALUES (0, 1, ?, 'ann', ?)";
        index.execute(insert, params![number / 1200, number.to_string()]).unwrap();
    }
    for (limit, first) in [(None, 0), (Some(2000), 500), (Some(0), 2500), (Some(usize::MAX), 0)] {
        let mut export =
            Export::begin(&index, AuditFilter { limit, ..Default::default() }).unwrap();
        let all: String = (0..4).map(|_| export.next_lines(&index).unwrap()).collect();
        assert!(all.lines().map(|line| line.parse::<i32>().unwrap()).eq(first..2500), "{limit:?}");
    }
}
