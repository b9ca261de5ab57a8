//! The indexes of an array's tasks, as Slurm writes them: `0-999`, `1,3,10-20:2`, `0-999%8`.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::base::{
    error::{UserError, quoted},
    limits,
};

/// The indexes of an array job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Array {
    /// The indexes, in rising order and with no overlap.
    runs: Vec<IndexRange>,
    /// How many tasks may run at once.
    pub limit: Option<u32>,
}

/// Indexes at equal steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct IndexRange {
    first: u32,
    step: u32,
    count: u32,
}

impl IndexRange {
    fn last(self) -> u32 {
        self.first + (self.count - 1) * self.step
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (range, step) = text.split_once(':').unwrap_or((text, "1"));
        let ends = range.split_once("..").or_else(|| range.split_once(['-', '–']));
        let (first, last) = ends.unwrap_or((range, range));
        let first = number(first)?;
        let last = number(last)?;
        let step = number(step)?;
        let span =
            last.checked_sub(first).ok_or_else(|| format!("{first}-{last} runs backwards"))?;
        let count = span.checked_div(step).ok_or("its step is 0")?.saturating_add(1);
        Ok(Self { first, step: if count == 1 { 1 } else { step }, count })
    }
}

fn number(text: &str) -> Result<u32, String> {
    let describe = |_| format!("{} is not a whole number up to {}", quoted(text.trim()), u32::MAX);
    text.trim().parse().map_err(describe)
}

impl Array {
    /// Makes an array of indexes in rising order. Returns `None` if there are none, or if
    /// they make too many ranges.
    pub fn of(indexes: impl IntoIterator<Item = u32>, limit: Option<u32>) -> Option<Self> {
        let mut runs: Vec<IndexRange> = Vec::new();
        for index in indexes {
            match runs.last_mut() {
                Some(run) if run.count == 1 => {
                    run.step = index - run.first;
                    run.count = 2;
                }
                Some(run) if index - run.last() == run.step => run.count += 1,
                _ => runs.push(IndexRange { first: index, step: 1, count: 1 }),
            }
        }
        (1..=limits::ARRAY_RANGES).contains(&runs.len()).then_some(Self { runs, limit })
    }

    /// This array without the indexes of `other`, or `None` as for [`Self::of`].
    pub fn without(&self, other: &Self) -> Option<Self> {
        let mut others = other.indexes_from(0).peekable();
        let is_kept = |index: &u32| {
            while others.next_if(|other| other < index).is_some() {}
            others.peek() != Some(index)
        };
        Self::of(self.indexes_from(0).filter(is_kept), self.limit)
    }

    /// The tasks from `index` on, or `None` if there are none.
    pub fn tail_from(&self, index: u32) -> Option<Self> {
        let mut runs = Vec::new();
        for run in &self.runs {
            let skipped = index.saturating_sub(run.first).div_ceil(run.step);
            if skipped < run.count {
                let first = run.first + skipped * run.step;
                runs.push(IndexRange { first, step: run.step, count: run.count - skipped });
            }
        }
        (!runs.is_empty()).then_some(Self { runs, limit: self.limit })
    }

    /// The lowest and the highest index.
    pub fn bounds(&self) -> (u32, u32) {
        (self.runs.first().map_or(0, |run| run.first), self.runs.last().map_or(0, |run| run.last()))
    }

    pub fn count(&self) -> u32 {
        self.runs.iter().fold(0, |count, run| count.saturating_add(run.count))
    }

    /// The index of the task that has `before` tasks before it.
    pub fn nth(&self, mut before: u32) -> Option<u32> {
        for run in &self.runs {
            match before.checked_sub(run.count) {
                Some(rest) => before = rest,
                None => return Some(run.first + before * run.step),
            }
        }
        None
    }

    /// How many tasks have a lower index.
    pub fn before(&self, index: u32) -> u32 {
        let of_run =
            |run: &IndexRange| index.saturating_sub(run.first).div_ceil(run.step).min(run.count);
        self.runs.iter().map(of_run).sum()
    }

    /// Keeps the first `count` tasks, and at least one.
    pub fn truncate(&mut self, count: u32) {
        let mut left = count.max(1);
        self.runs.retain_mut(|run| {
            run.count = run.count.min(left);
            left -= run.count;
            run.count > 0
        });
    }

    pub fn contains(&self, index: u32) -> bool {
        self.nth(self.before(index)) == Some(index)
    }

    /// The indexes from `index` on, in rising order.
    pub fn indexes_from(&self, index: u32) -> impl Iterator<Item = u32> {
        self.runs.iter().flat_map(move |run| {
            (index.saturating_sub(run.first).div_ceil(run.step)..run.count)
                .map(|nth| run.first + nth * run.step)
        })
    }
}

impl FromStr for Array {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let malformed = |cause: String| {
            UserError::new(format!("{} is not a list of indexes: {cause}", quoted(text)))
                .hint("write `0-99`, `1,4,10-20:2`, or `0-99%8` to run at most 8 at once")
        };
        let (list, limit) = match text.split_once('%') {
            Some((list, limit)) => (list, Some(limit)),
            None => (text, None),
        };
        let runs =
            list.split(',').map(IndexRange::parse).collect::<Result<_, _>>().map_err(malformed)?;
        let mut array = Self { runs, limit: limit.map(number).transpose().map_err(malformed)? };
        if array.limit == Some(0) {
            return Err(malformed("with `%0`, no task could run".to_owned()));
        }
        if array.count() > limits::ARRAY_TASKS || array.runs.len() > limits::ARRAY_RANGES {
            let tasks = limits::ARRAY_TASKS;
            let ranges = limits::ARRAY_RANGES;
            return Err(UserError::new(format!(
                "an array has at most {tasks} tasks, in {ranges} ranges"
            )));
        }
        array.runs.sort_by_key(|run| run.first);
        match array.runs.windows(2).find(|pair| pair[0].last() >= pair[1].first) {
            Some(pair) => Err(UserError::new(format!("two ranges overlap at {}", pair[1].first))),
            None => Ok(array),
        }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.runs.iter().map(|run| match (run.count, run.step) {
            (1, _) => run.first.to_string(),
            (_, 1) => format!("{}-{}", run.first, run.last()),
            (_, step) => format!("{}-{}:{step}", run.first, run.last()),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))?;
        if let Some(limit) = self.limit {
            write!(f, "%{limit}")?;
        }
        Ok(())
    }
}

stored_as_text!(Array);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indexes_come_in_order_from_any_point() {
        let array: Array = "20, 1..3,10-15:2 % 4".parse().unwrap();
        assert_eq!(array.to_string(), "1-3,10-14:2,20%4");
        assert_eq!(Vec::from_iter(array.indexes_from(0)), [1, 2, 3, 10, 12, 14, 20]);
        assert_eq!(Vec::from_iter(array.indexes_from(11)), [12, 14, 20]);
        assert_eq!(array.tail_from(11).unwrap().to_string(), "12-14:2,20%4");
        assert_eq!(array.tail_from(21), None);
        assert_eq!([11, 12, 21].map(|index| array.contains(index)), [false, true, false]);
        for (bad, cause) in [
            ("", "not a whole number"),
            ("a", "not a whole number"),
            ("-1", "not a whole number"),
            ("0-99999999999", "up to 4294967295"),
            ("5-1", "5-1 runs backwards"),
            ("1-5:0", "its step is 0"),
            ("0-9%0", "no task could run"),
            ("1,1", "overlap at 1"),
            ("0-5,3", "overlap at 3"),
            ("0-4294967295", "an array has at most"),
        ] {
            let error = bad.parse::<Array>().unwrap_err();
            assert!(error.message.contains(cause), "{error}");
        }
    }
}
