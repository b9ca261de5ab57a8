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
