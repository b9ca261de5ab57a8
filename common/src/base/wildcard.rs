//! Patterns with `*` and `?`, for the names of nodes and hosts.

/// `*` stands for any text, and `?` for one character.
pub fn is_like(pattern: &str, name: &str) -> bool {
    // Which beginnings of the name the pattern so far can stand for.
    let mut reached: Vec<bool> = (0..=name.len()).map(|length| length == 0).collect();
    for wanted in pattern.bytes() {
        let mut before = reached[0];
        reached[0] &= wanted == b'*';
        for (at, byte) in name.bytes().enumerate() {
            let here = reached[at + 1];
            reached[at + 1] = match wanted {
                b'*' => here || reached[at],
                _ => before && (wanted == b'?' || wanted == byte),
            };
            before = here;
        }
    }
    reached[name.len()]
}
