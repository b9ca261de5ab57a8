//! Lists of nodes as Slurm writes them: `gpu[01-08,12],login1`.

use crate::{
    ids::NodeName,
    limits,
    mistake::{Mistake, quoted},
};

pub fn expand(text: &str) -> Result<Vec<NodeName>, Mistake> {
    expand_ranges(text)?.into_iter().map(NodeName::try_from).collect()
}

/// Whatever else the words hold is left as it is.
pub(crate) fn expand_ranges(text: &str) -> Result<Vec<String>, Mistake> {
    let malformed = || {
        Mistake::new(format!("{} is not a list of up to {} nodes", quoted(text), limits::HOSTS))
            .hint("write names with commas, or ranges such as `gpu[01-08,12]`")
    };
    let mut in_range = false;
    let patterns = text.split(|c: char| {
        in_range = (in_range || c == '[') && c != ']';
        !in_range && (c == ',' || c.is_whitespace())
    });
    let mut names = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        names.extend(expand_one(pattern, limits::HOSTS - names.len()).ok_or_else(malformed)?);
    }
    Ok(names)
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
        (names, pattern) = (longer, after);
    }
    let fits = names.len() <= most && pattern.len() <= 255;
    fits.then(|| names.into_iter().map(|name| name + pattern).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_keep_their_padding() {
        let names = super::expand("gpu[08-10,3], r[1-2]n[1-2] login").unwrap();
        let names: Vec<&str> = names.iter().map(|name| name.as_str()).collect();
        assert_eq!(names.join(" "), "gpu08 gpu09 gpu10 gpu3 r1n1 r1n2 r2n1 r2n2 login");
        for bad in ["a[1", "a[2-1]", "a[x]", "a[1-99999999999]", "a[1-999]b[1-999]", "a.b"] {
            assert!(super::expand(bad).is_err(), "{bad}");
        }
    }
}
