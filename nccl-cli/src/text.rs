//! Words and numbers as the reports write them.

pub use nccl_launch::__cli::name_ranks as ranks;

/// `text` on one line, with nothing that a terminal would obey.
pub fn plain(text: &str) -> String {
    let shown = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(shown).collect()
}

/// A size in the largest binary unit that it fills: `512 B`, `1.5 MiB`.
pub fn bytes(count: u64) -> String {
    let power = count.max(1).ilog(1024);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    let amount = format!("{:.1}", count as f64 / 1024f64.powi(power as i32));
    format!("{} {unit}", amount.trim_end_matches(".0"))
}

/// `1 rank` or `2 ranks`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn hostname() -> String {
    plain(&gethostname::gethostname().to_string_lossy())
}

/// As `2026-01-31 23:59:59`, in UTC.
pub fn now() -> String {
    let time = humantime::format_rfc3339_seconds(std::time::SystemTime::now());
    time.to_string().replace('T', " ").replace('Z', "")
}
