//! Random calls, against a map.

use std::collections::HashMap;

use fastrand::Rng;

use super::*;

/// Makes seeded calls on a fresh part of `store`, and checks each result.
pub fn assert_acts_as_a_map(store: &Store, seed: u64) {
    let store = store.with_prefix(&format!("model {seed}"));
    let mut rng = Rng::with_seed(seed);
    let mut map: HashMap<&str, Vec<u8>> = HashMap::new();
    let keys = ["", "a", "a/b", "ключ", "nul\0"];
    let values: [&[u8]; 6] = [
        b"",
        b"1",
        b"42",
        b"\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF",
        &[0; 257],
        &[b'x'; 70_000],
    ];
    for step in 0..300 {
        let at = format!("seed {seed}, step {step}");
        let (key, value) = (rng.choice(keys).unwrap(), rng.choice(values).unwrap());
        let old = map.get(key).cloned();
        match rng.u8(..8) {
            0 => {
                store.set(key, value).unwrap();
                map.insert(key, value.to_vec());
            }
            1 => {
                store.append(key, value).unwrap();
                map.entry(key).or_default().extend(value);
            }
            2 => assert_eq!(
                store.delete(key).unwrap(),
                map.remove(key).is_some(),
                "{at}"
            ),
            3 => {
                let number = |text: Vec<u8>| String::from_utf8(text).ok()?.parse::<i32>().ok();
                if let Some(old) = old.map_or(Some(0), number) {
                    let amount = rng.i64(-50..50);
                    assert_eq!(
                        store.add(key, amount).unwrap(),
                        i64::from(old) + amount,
                        "{at}"
                    );
                    map.insert(key, (i64::from(old) + amount).to_string().into_bytes());
                }
            }
            4 | 5 => {
                let old = old.unwrap_or_default();
                let expected = if rng.bool() {
                    &old
                } else {
                    rng.choice(values).unwrap()
                };
                if expected == old {
                    map.insert(key, value.to_vec());
                }
                let now = map.get(key).cloned().unwrap_or_default();
                assert!(
                    store.compare_set(key, expected, value).unwrap() == now,
                    "{at}"
                );
            }
            6 => {
                let asked: Vec<_> = (0..rng.u8(..4))
                    .map(|_| rng.choice(keys).unwrap())
                    .collect();
                match asked
                    .iter()
                    .map(|key| map.get(key).cloned())
                    .collect::<Option<Vec<_>>>()
                {
                    Some(values) => {
                        store.wait(&asked).unwrap();
                        assert!(store.multi_get(&asked).unwrap() == values, "{at}");
                    }
                    None => {
                        let hasty = store.with_timeout(Duration::ZERO);
                        assert_fails(hasty.wait(&asked), ErrorKind::Timeout, "");
                        assert_fails(hasty.multi_get(&asked), ErrorKind::Timeout, "");
                    }
                }
            }
            _ => assert!(store.try_get(key).unwrap() == old, "{at}"),
        }
    }
    for key in keys {
        assert!(
            store.try_get(key).unwrap().as_ref() == map.get(key),
            "seed {seed}"
        );
    }
}

#[test]
fn random_calls_act_as_on_a_map() {
    let (_server, store) = server_and_client();
    thread::scope(|scope| {
        for seed in 0..8 {
            let store = &store;
            scope.spawn(move || assert_acts_as_a_map(store, seed));
        }
    });
}
