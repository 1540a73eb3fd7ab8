//! Holds every Markdown file of the repository to the code. `docs/testing.md` has the rules.

mod commands;
#[cfg(target_os = "linux")]
mod driver;
mod links;
#[cfg(target_os = "linux")]
#[path = "../../mock/mod.rs"]
mod mock;
mod names;
mod pages;
mod samples;
mod variables;

use std::sync::LazyLock;

use pages::Page;

static PAGES: LazyLock<Vec<Page>> = LazyLock::new(pages::all);

/// What a check has against a page, by line.
type Faults = Vec<(usize, String)>;

/// Fails with all that `check` finds on any page.
#[track_caller]
fn check_all(check: impl Fn(&Page) -> Faults) {
    assert!(PAGES.iter().any(|page| page.path == "README.md"));
    let mut report = String::new();
    for page in PAGES.iter() {
        for (line, fault) in check(page) {
            report += &format!("\n{}:{line}: {fault}", page.path);
        }
    }
    assert!(report.is_empty(), "{report}");
}

/// The lines of `markdown` on which `check` finds a fault, were it a page of the manual.
fn faulty_lines(check: impl Fn(&Page) -> Faults, markdown: &str) -> Vec<usize> {
    let faults = check(&pages::parse("docs/trial.md", markdown));
    faults.into_iter().map(|(line, _)| line).collect()
}

/// The runs of letters, digits and underscores in `text`.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| !word.is_empty())
}
