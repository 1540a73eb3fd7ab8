//! What holds of the list parsers on any input. The fuzzer checks the same.

use super::hostlist::{MAX_HOSTS, MAX_NAME, expand, tasks_on_node};

pub fn check(text: &str) {
    if let Ok(hosts) = expand(text) {
        assert!((1..=MAX_HOSTS).contains(&hosts.len()));
        for host in &hosts {
            assert!((1..=MAX_NAME).contains(&host.len()), "{host:?}");
            assert!(!host.contains(['[', ']', ',', ' ', '\0']), "{host:?}");
        }
        if hosts.len() <= 1000 {
            assert_eq!(expand(&hosts.join(",")).as_ref(), Ok(&hosts));
            assert_eq!(
                expand(&format!("{text},{text}\r")),
                Ok([&hosts[..], &hosts].concat())
            );
        }
    }
    for node in [1, 7, usize::MAX] {
        if let Some(tasks) = tasks_on_node(text, node) {
            assert!(tasks_on_node(text, node - 1).is_some());
            assert_eq!(
                tasks_on_node(&format!("9,{text}"), node),
                tasks_on_node(text, node - 1)
            );
            assert!(text.contains(&tasks.to_string()));
        }
    }
}
