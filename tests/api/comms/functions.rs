//! Holds the table in docs/functions.md to the bindings, the source and the emulator.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs;
use std::path::Path;

use nccl::Version;
use nccl::emu::{Machine, Pose};

use super::wheels::{NCCL_2_18, NCCL_2_32};

#[path = "../../../nccl/src/native/releases.rs"]
mod releases;

struct Row {
    since: Version,
    /// The Rust items; none if the function is left out.
    items: Vec<String>,
}

fn read(path: impl AsRef<Path>) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    fs::read_to_string(&path).unwrap_or_else(|why| panic!("{}: {why}", path.display()))
}

fn table() -> BTreeMap<String, Row> {
    let mut table = BTreeMap::new();
    for line in read("docs/functions.md")
        .lines()
        .filter(|line| line.starts_with("| `nccl"))
    {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let ["", function, since, rust, ""] = cells[..] else {
            panic!("not three cells: {line}")
        };
        let numbers: Vec<u32> = since
            .split('.')
            .map(|number| number.parse().unwrap())
            .collect();
        let items: Vec<_> = match rust.strip_prefix("Left out: ") {
            Some(_) => Vec::new(),
            None => rust
                .split('`')
                .skip(1)
                .step_by(2)
                .map(str::to_owned)
                .collect(),
        };
        assert!(
            rust.starts_with("Left out: ") || !items.is_empty(),
            "{line}"
        );
        let since = Version::new(numbers[0], numbers[1], numbers[2]);
        let twin = table.insert(function.trim_matches('`').to_owned(), Row { since, items });
        assert!(twin.is_none(), "{function} has two rows");
    }
    table
}

fn sources(folder: &Path, all: &mut String) {
    for entry in fs::read_dir(folder).unwrap() {
        match entry.unwrap().path() {
            path if path.is_dir() => sources(&path, all),
            path => *all += &read(path),
        }
    }
}

/// The names that follow `before` in `text`, and that an opening bracket follows.
fn names_after(before: &str, text: &str) -> BTreeSet<String> {
    let name = |rest: &str| {
        let (name, _) = rest.split_once('(')?;
        name.chars()
            .all(char::is_alphanumeric)
            .then(|| format!("nccl{name}"))
    };
    text.split(&format!("{before}nccl"))
        .skip(1)
        .filter_map(name)
        .collect()
}

#[test]
fn the_table_has_a_row_for_each_function_of_the_bindings_and_counts_them_right() {
    let table = table();
    let bound = names_after("pub fn ", &read("nccl-sys/src/generated.rs"));
    assert_eq!(table.keys().cloned().collect::<BTreeSet<_>>(), bound);
    let wrapped = table.values().filter(|row| !row.items.is_empty()).count();
    assert!(wrapped >= 60, "only {wrapped} are wrapped");
    assert!(
        read("docs/functions.md").contains(&format!("{wrapped} of the {} functions", bound.len()))
    );
}

#[test]
fn exactly_the_wrapped_functions_are_called_and_each_item_has_its_alias() {
    let mut source = String::new();
    sources(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("nccl/src"),
        &mut source,
    );
    let lines = source
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    let code: String = lines.flat_map(str::split_whitespace).collect();
    for (function, row) in table() {
        // Through `nccl!`, a macro around it, or the table's field.
        let calls = [",#(", ",#);", ".nccl.#.map(", ".nccl.#.inspect("];
        let requirements = code.matches(&format!("libs,{function});")).count();
        let called = calls.map(|call| code.matches(&call.replace('#', &function)).count());
        assert_eq!(
            called.iter().sum::<usize>() > requirements,
            !row.items.is_empty(),
            "{function}"
        );

        let alias = format!("\"{function}\"");
        let aliased: Vec<_> = (code.split("#[doc(alias").skip(1).enumerate())
            .filter(|(_, rest)| rest.split(']').next().unwrap().contains(&alias))
            .map(|(nth, _)| code.splitn(nth + 2, "#[doc(alias").last().unwrap())
            .map(|rest| {
                rest.split_once("]pub")
                    .unwrap()
                    .1
                    .split(['(', '<', '{', ';'])
                    .next()
                    .unwrap()
            })
            .collect();
        for item in &row.items {
            let name = item.rsplit("::").next().unwrap();
            let is_it = |declared: &&str| {
                ["fn", "unsafefn", "struct", "enum"]
                    .iter()
                    .any(|kind| declared.strip_prefix(kind) == Some(name))
            };
            assert!(
                aliased.iter().any(is_it),
                "{item} lacks the alias {function}, which is on {aliased:?}"
            );
        }
    }
}

#[test]
fn errors_name_the_release_that_the_table_does() {
    for (function, row) in table() {
        let (minor, patch) = releases::first_release_with(&function);
        assert_eq!(
            Version::new(2, minor, patch),
            row.since.max(Version::new(2, 18, 1)),
            "{function}"
        );
    }
}

#[test]
fn the_emulator_exports_each_wrapped_function_from_its_first_release_on() {
    for pose in [Pose::V2_18, Pose::V2_27, Pose::Latest] {
        let machine = Machine::builder(1).pose(pose).build().unwrap();
        let version = nccl::Runtime::on_emulator(&machine).unwrap().nccl_version();
        for (function, row) in table().into_iter().filter(|(_, row)| !row.items.is_empty()) {
            let address = machine.symbol(&CString::new(&*function).unwrap());
            assert_eq!(
                !address.is_null(),
                row.since <= version,
                "{function} in {version}"
            );
        }
    }
}

#[test]
#[ignore = "needs the wheels of `cargo xtask fetch`"]
fn the_table_has_the_functions_of_nvidias_headers() {
    for (wheels, version) in [
        (NCCL_2_18, Version::new(2, 18, 3)),
        (NCCL_2_32, Version::new(2, 32, 7)),
    ] {
        let header = read(wheels.include().join("nccl.h"));
        let declarations = header.lines().filter(|line| {
            ["ncclResult_t ", "const char* ", "void "]
                .iter()
                .any(|kind| line.trim_start().starts_with(kind))
        });
        let declared: BTreeSet<_> = declarations
            .flat_map(|line| names_after(" ", line))
            .collect();
        let listed = table().into_iter().filter(|(_, row)| row.since <= version);
        assert_eq!(
            listed
                .map(|(function, _)| function)
                .collect::<BTreeSet<_>>(),
            declared
        );
    }
}
