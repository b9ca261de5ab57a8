//! Patterns with `*` and `?`, for the names of nodes and hosts.

/// Whether `name` matches `pattern`, in which `*` stands for any text and `?` for one character.
pub fn matches_wildcard(pattern: &str, name: &str) -> bool {
    // `matches[n]` says whether the pattern so far matches the first `n` bytes of the name.
    let mut matches = vec![false; name.len() + 1];
    matches[0] = true;
    for pattern_byte in pattern.bytes() {
        let mut shorter_matched = matches[0];
        matches[0] &= pattern_byte == b'*';
        for (position, name_byte) in name.bytes().enumerate() {
            let matched = matches[position + 1];
            matches[position + 1] = match pattern_byte {
                b'*' => matched || matches[position],
                b'?' => shorter_matched,
                _ => shorter_matched && pattern_byte == name_byte,
            };
            shorter_matched = matched;
        }
    }
    matches[name.len()]
}
