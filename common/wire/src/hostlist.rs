//! Lists of nodes as Slurm writes them: `gpu[01-08,12],login1`.

/// None if it is malformed, or has more names than `most`.
pub fn expand(text: &str, most: usize) -> Option<Vec<String>> {
    let mut in_range = false;
    let patterns = text.split(|c: char| {
        in_range = (in_range || c == '[') && c != ']';
        !in_range && (c == ',' || c.is_whitespace())
    });
    let mut names = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        names.extend(expand_one(pattern, most - names.len())?);
    }
    Some(names)
}

fn expand_one(mut pattern: &str, most: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((before, rest)) = pattern.split_once('[') {
        let (ranges, after) = rest.split_once(']')?;
        let mut longer = Vec::new();
        for name in &names {
            for range in ranges.split(',').map(str::trim) {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let numbers = first.parse::<u64>().ok()?..=last.parse().ok()?;
                let width = first.len();
                if numbers.is_empty() || name.len() + before.len() + width > 255 {
                    return None;
                }
                let room = most.checked_sub(longer.len())? + 1;
                longer.extend(numbers.take(room).map(|n| format!("{name}{before}{n:0width$}")));
            }
        }
        names = longer;
        pattern = after;
    }
    let fits = names.len() <= most && pattern.len() <= 255;
    fits.then(|| names.into_iter().map(|name| name + pattern).collect())
}
