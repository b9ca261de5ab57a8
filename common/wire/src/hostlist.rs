//! Lists of nodes as Slurm writes them: `gpu[01-08,12],login1`.

const MAX_NAME_LENGTH: usize = 255;

/// Expands a list into names. Returns `None` if it is malformed, or has more than `max_names`.
pub fn expand(text: &str, max_names: usize) -> Option<Vec<String>> {
    let mut is_in_brackets = false;
    let patterns = text.split(|c: char| {
        is_in_brackets = (is_in_brackets || c == '[') && c != ']';
        !is_in_brackets && (c == ',' || c.is_whitespace())
    });
    let mut names = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        names.extend(expand_one(pattern, max_names - names.len())?);
    }
    Some(names)
}

/// Names that differ only in the number at their end, and that are written in one pair of brackets.
struct Family<'a> {
    prefix: &'a str,
    /// The first and the last number of each run, as they are written.
    runs: Vec<(&'a str, &'a str)>,
}

/// Whether a run that begins with `first` and ends with `last` would go on with `next`.
fn continues(first: &str, last: &str, next: &str) -> bool {
    let successor = last.parse::<u64>().ok().and_then(|last| last.checked_add(1));
    successor.is_some_and(|number| format!("{number:0width$}", width = first.len()) == next)
}

/// A name's prefix, and the digits at its end.
pub fn split_number(name: &str) -> (&str, &str) {
    name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len())
}

/// Writes names as a list that [`expand`] reads, in the same order.
pub fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut families: Vec<Family<'a>> = Vec::new();
    for name in names {
        let (prefix, number) = split_number(name);
        let family = families.last_mut().filter(|family| family.prefix == prefix);
        match family {
            Some(Family { runs, .. }) if !number.is_empty() && !runs[0].0.is_empty() => {
                match runs.last_mut() {
                    Some((first, last)) if continues(first, last, number) => *last = number,
                    _ => runs.push((number, number)),
                }
            }
            _ => families.push(Family { prefix, runs: vec![(number, number)] }),
        }
    }
    let write = |Family { prefix, runs }: &Family<'_>| match runs[..] {
        [(first, last)] if first == last => format!("{prefix}{first}"),
        _ => {
            let write_run = |(first, last): &(&str, &str)| {
                if first == last { (*first).to_owned() } else { format!("{first}-{last}") }
            };
            format!("{prefix}[{}]", runs.iter().map(write_run).collect::<Vec<_>>().join(","))
        }
    };
    families.iter().map(write).collect::<Vec<_>>().join(",")
}

/// Expands one pattern, which may have several pairs of brackets, as in `r[1-2]n[1-4]`.
fn expand_one(mut pattern: &str, max_names: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((before, rest)) = pattern.split_once('[') {
        let (ranges, after) = rest.split_once(']')?;
        let mut expanded = Vec::new();
        for name in &names {
            for range in ranges.split(',').map(str::trim) {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let numbers = first.parse::<u64>().ok()?..=last.parse().ok()?;
                let width = first.len();
                if numbers.is_empty() || name.len() + before.len() + width > MAX_NAME_LENGTH {
                    return None;
                }
                // One name too many is enough to fail, so a huge range is never expanded.
                let room = max_names.checked_sub(expanded.len())? + 1;
                expanded.extend(
                    numbers.take(room).map(|number| format!("{name}{before}{number:0width$}")),
                );
            }
        }
        names = expanded;
        pattern = after;
    }
    let fits = names.len() <= max_names && pattern.len() <= MAX_NAME_LENGTH;
    fits.then(|| names.into_iter().map(|name| name + pattern).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compressed_list_expands_to_the_same_names() {
        for list in ["", "a", "a1", "a[1-2,04-05],b", "a,a[9-11],a", "g[08-10,3],r1n[1-2],r2n1"] {
            let names = expand(list, 100).unwrap();
            assert_eq!(compress(names.iter().map(String::as_str)), list);
        }
    }
}
