//! The command line is promised, so a change to it must show in `api/nccl-cli.txt`.

use std::error::Error;
use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

use crate::Cli;

/// The values that `arg` takes, in the words with which it refuses another.
fn takes(arg: &Arg) -> Option<String> {
    let alone = Arg::new("value").value_parser(arg.get_value_parser().clone());
    let parsed = Command::new("").arg(alone).try_get_matches_from(["", "?"]);
    Some(parsed.err()?.source()?.to_string())
}

fn describe(arg: &Arg) -> String {
    let shorts = arg
        .get_short()
        .into_iter()
        .chain(arg.get_all_short_aliases().unwrap_or_default());
    let longs = arg
        .get_long()
        .into_iter()
        .chain(arg.get_all_aliases().unwrap_or_default());
    let mut words: Vec<_> = shorts.map(|short| format!("-{short}")).collect();
    words.extend(longs.map(|long| format!("--{long}")));
    if arg.get_action().takes_values() {
        let names = arg.get_value_names().unwrap_or_default();
        words.extend(names.iter().map(|name| format!("<{name}>")));
        let defaults = arg.get_default_values().iter();
        words.extend(defaults.map(|value| format!("[default: {}]", value.display())));
        words.extend(takes(arg).map(|values| format!("[{values}]")));
    }
    words.extend(arg.is_required_set().then(|| "[required]".to_owned()));
    words.extend(arg.is_hide_set().then(|| "[hidden]".to_owned()));
    words.join(" ")
}

fn list(command: &Command, parent: &str, lines: &mut Vec<String>) {
    let name = format!("{parent}{} ", command.get_name());
    lines.extend(
        command
            .get_arguments()
            .map(|arg| format!("{name}{}\n", describe(arg))),
    );
    for inner in command.get_subcommands() {
        list(inner, &name, lines);
    }
}

#[test]
fn the_flags_are_those_that_are_listed() {
    let (mut command, mut lines) = (Cli::command(), Vec::new());
    command.build();
    list(&command, "", &mut lines);
    lines.sort();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../api/nccl-cli.txt");
    if env::var_os("UPDATE_API").is_some() {
        fs::write(path, lines.concat()).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == lines.concat(),
        "the flags have changed: run `UPDATE_API=1 cargo test -p nccl-cli --bins`, and read the diff of api/nccl-cli.txt"
    );
}
