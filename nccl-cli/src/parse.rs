//! Numbers as flags and variables give them.

use std::time::Duration;

/// A whole number in decimal, or after `0x` or `0b`.
pub fn number(text: &str) -> Option<usize> {
    let text = text.trim().to_lowercase();
    match text.split_at_checked(2) {
        Some(("0x", digits)) => usize::from_str_radix(digits, 16).ok(),
        Some(("0b", digits)) => usize::from_str_radix(digits, 2).ok(),
        _ => text.parse().ok(),
    }
}

pub fn within(least: usize, most: usize) -> impl Clone + Fn(&str) -> Result<usize, String> {
    move |text| {
        let number = number(text).filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("expected a whole number from {least} to {most}"))
    }
}

/// With or without an `s` after it.
pub fn seconds(least: f64, most: f64) -> impl Clone + Fn(&str) -> Result<Duration, String> {
    move |text| {
        let text = text.trim();
        let seconds = text
            .strip_suffix(['s', 'S'])
            .unwrap_or(text)
            .trim()
            .parse()
            .ok();
        seconds
            .filter(|seconds| (least..=most).contains(seconds))
            .map(Duration::from_secs_f64)
            .ok_or_else(|| format!("expected a number of seconds from {least} to {most}"))
    }
}
