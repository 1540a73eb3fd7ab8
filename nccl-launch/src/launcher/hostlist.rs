//! Slurm's two compact lists: hosts, as in `gpu[08-09,11]`, and tasks per node, as in `3,1(x2)`.

/// The most hosts in a list.
pub const MAX_HOSTS: usize = 1 << 17;
/// The most bytes in a host's name.
pub const MAX_NAME: usize = 255;

/// The hosts of a list in its order, at least one. The error says what is wrong with the list.
pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut hosts = Vec::new();
    let mut rest = list;
    loop {
        rest = rest.trim_start_matches(is_separator);
        if rest.is_empty() {
            return if hosts.is_empty() {
                Err("it is empty".into())
            } else {
                Ok(hosts)
            };
        }
        let (pattern, after) = Pattern::parse(rest)?;
        pattern.expand(&mut hosts)?;
        rest = after;
    }
}

fn is_separator(c: char) -> bool {
    c == ',' || c.is_ascii_whitespace()
}

/// One entry of a list, such as `rack[1-2]n[01-16]`.
struct Pattern<'a> {
    /// Each pair of brackets, with the text before it.
    parts: Vec<(&'a str, Vec<Span>)>,
    suffix: &'a str,
}

/// `08-11`. The first number's width is the least width of all.
struct Span {
    first: u64,
    last: u64,
    width: usize,
}

impl<'a> Pattern<'a> {
    /// The entry at the start of `text`, and what follows it.
    fn parse(mut text: &'a str) -> Result<(Self, &'a str), String> {
        let mut parts = Vec::new();
        loop {
            let in_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            let (plain, rest) = text.split_at(text.find(|c| !in_name(c)).unwrap_or(text.len()));
            match rest.chars().next() {
                Some('[') => {
                    let (inside, rest) = rest[1..].split_once(']').ok_or("a [ is not closed")?;
                    parts.push((
                        plain,
                        inside
                            .split(',')
                            .map(Span::parse)
                            .collect::<Result<_, _>>()?,
                    ));
                    text = rest;
                }
                Some(c) if !is_separator(c) => return Err(format!("a name cannot hold {c:?}")),
                _ => {
                    return Ok((
                        Self {
                            parts,
                            suffix: plain,
                        },
                        rest,
                    ));
                }
            }
        }
    }

    /// Checks the limits first, so that a short list cannot ask for much time or memory.
    fn expand(&self, hosts: &mut Vec<String>) -> Result<(), String> {
        let (mut count, mut longest) = (1u64, self.suffix.len());
        for (text, spans) in &self.parts {
            count = count.saturating_mul(spans.iter().map(Span::len).fold(0, u64::saturating_add));
            longest += text.len() + spans.iter().map(Span::widest).max().unwrap_or(0);
        }
        if count > (MAX_HOSTS - hosts.len()) as u64 {
            return Err(format!("it has more than {MAX_HOSTS} hosts"));
        }
        if longest > MAX_NAME {
            return Err(format!("a name is longer than {MAX_NAME} bytes"));
        }
        self.complete(0, &mut String::new(), hosts);
        Ok(())
    }

    fn complete(&self, part: usize, name: &mut String, hosts: &mut Vec<String>) {
        let Some((text, spans)) = self.parts.get(part) else {
            return hosts.push([name, self.suffix].concat());
        };
        let kept = name.len();
        for &Span { first, last, width } in spans {
            for number in first..=last {
                name.truncate(kept);
                name.push_str(&format!("{text}{number:0width$}"));
                self.complete(part + 1, name, hosts);
            }
        }
    }
}

impl Span {
    fn parse(text: &str) -> Result<Self, String> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        match number(low).zip(number(high)) {
            Some((first, last)) if first <= last => Ok(Self {
                first,
                last,
                width: low.len(),
            }),
            _ => Err("brackets must hold numbers and rising ranges, as in [1,4-7]".into()),
        }
    }

    fn len(&self) -> u64 {
        (self.last - self.first).saturating_add(1)
    }

    fn widest(&self) -> usize {
        self.width.max(self.last.to_string().len())
    }
}

fn number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

/// The entry `node` of a list of task counts, or `None` if the list is malformed or too short.
pub fn tasks_on_node(list: &str, node: usize) -> Option<usize> {
    let mut before = node as u64;
    for entry in list.split(',').map(str::trim) {
        let (tasks, nodes) = match entry.split_once("(x") {
            Some((tasks, nodes)) => (number(tasks)?, number(nodes.strip_suffix(')')?)?),
            None => (number(entry)?, 1),
        };
        if before < nodes {
            return tasks.try_into().ok();
        }
        before -= nodes;
    }
    None
}
