//! Ranks as messages name them.

use std::fmt::Display;

/// The most ranges, or groups of ranks, that one message lists.
const LISTED: usize = 8;

/// `0-2, 5` for ascending ranks.
pub(crate) fn ranges(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b));
    let mut parts: Vec<_> = (runs.clone().take(LISTED))
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    match runs.skip(LISTED).map(<[_]>::len).sum::<usize>() {
        0 => {}
        rest => parts.push(format!("and {rest} more")),
    }
    parts.join(", ")
}

/// `rank 3` or `ranks 0-2`.
pub fn name(ranks: &[usize]) -> String {
    format!("{} {}", number(ranks, "rank", "ranks"), ranges(ranks))
}

/// The form of a word that goes with `ranks`.
pub(crate) fn number<'a>(ranks: &[usize], one: &'a str, many: &'a str) -> &'a str {
    if ranks.len() == 1 { one } else { many }
}

/// The ranks that have each value. The smallest group is the likeliest culprit, and comes first.
pub(crate) fn groups<T: PartialEq>(
    values: impl IntoIterator<Item = (usize, T)>,
) -> Vec<(Vec<usize>, T)> {
    let mut groups: Vec<(Vec<usize>, T)> = Vec::new();
    for (rank, value) in values {
        match groups.iter_mut().find(|group| group.1 == value) {
            Some(group) => group.0.push(rank),
            None => groups.push((vec![rank], value)),
        }
    }
    groups.sort_by_key(|group| group.0.len());
    groups
}

/// The first few clauses, with semicolons between them.
pub(crate) fn list(clauses: impl IntoIterator<Item = impl Display>) -> String {
    let mut clauses = clauses.into_iter();
    let mut parts: Vec<_> = clauses
        .by_ref()
        .take(LISTED)
        .map(|c| c.to_string())
        .collect();
    match clauses.count() {
        0 => {}
        rest => parts.push(format!("and {rest} more like these")),
    }
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_ranks_are_compressed_and_long_lists_are_cut() {
        assert_eq!(name(&[3]), "rank 3");
        assert_eq!(name(&[0, 1, 2, 5, 7, 8]), "ranks 0-2, 5, 7-8");
        let even: Vec<_> = (0..200).step_by(2).collect();
        assert_eq!(name(&even), "ranks 0, 2, 4, 6, 8, 10, 12, 14, and 92 more");
    }
}
