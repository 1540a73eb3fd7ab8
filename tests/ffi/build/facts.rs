//! Turns every type and constant of the -sys crates into questions that C and Rust each answer.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::fs;

use syn::{Fields, FieldsNamed, Item, ItemConst, Type};

pub struct Fact {
    name: String,
    /// The C identifiers that a header must have to answer.
    needs: Vec<String>,
    /// A statement that reports the answer under `NAME`.
    c: String,
    /// An expression for the answer's bytes.
    rust: String,
}

impl Fact {
    fn number(name: String, needs: &[&str], c: String, rust: String) -> Self {
        Self {
            name,
            needs: needs.iter().map(ToString::to_string).collect(),
            c: format!("NUMBER(NAME, {c})"),
            rust: format!("bytes(&(({rust}) as i64))"),
        }
    }
}

/// The facts about what these Rust files declare.
pub fn of(files: &[&str]) -> Result<Vec<Fact>, Box<dyn Error>> {
    let mut items = Vec::new();
    for file in files {
        items.extend(syn::parse_file(&fs::read_to_string(file)?)?.items);
    }
    let (mut facts, mut enums, mut records) = (Vec::new(), HashSet::new(), HashMap::new());
    for item in &items {
        let (name, keyword, fields) = match item {
            Item::Union(item) => (&item.ident, "union", field_names(&item.fields)),
            Item::Struct(item) => match &item.fields {
                Fields::Named(fields) => (&item.ident, "struct", field_names(fields)),
                _ => (&item.ident, "enum", vec![]),
            },
            _ => continue,
        };
        let name = name.to_string();
        if name == "Api" || fields == ["_unused"] {
            continue;
        }
        facts.extend(layout(&name, keyword, &fields));
        if keyword == "enum" {
            enums.insert(name);
        } else {
            records.insert(name, fields);
        }
    }
    for item in &items {
        if let Item::Const(item) = item
            && matches!(item.vis, syn::Visibility::Public(_))
        {
            facts.extend(constant(item, &enums, &records));
        }
    }
    for version in ["2, 8, 4", "2, 9, 6", "2, 32, 7", "3, 0, 1"] {
        let call = format!("NCCL_VERSION({version})");
        facts.push(Fact::number(call.clone(), &[], call.clone(), call));
    }
    Ok(facts)
}

/// Reserved bytes are left out: each CUDA version names another part of them.
fn field_names(fields: &FieldsNamed) -> Vec<String> {
    let names = fields
        .named
        .iter()
        .flat_map(|field| &field.ident)
        .map(ToString::to_string);
    names.filter(|name| name != "reserved").collect()
}

fn layout(name: &str, keyword: &str, fields: &[String]) -> Vec<Fact> {
    let has_typedef = name.starts_with("nccl") || name.ends_with("_t");
    let ty = if has_typedef {
        name.to_owned()
    } else {
        format!("{keyword} {name}")
    };
    let mut facts = Vec::new();
    for (what, operator) in [("size", "sizeof"), ("align", "_Alignof")] {
        let (c, rust) = (
            format!("{operator}({ty})"),
            format!("{what}_of::<{name}>()"),
        );
        facts.push(Fact::number(format!("{what} of {name}"), &[name], c, rust));
    }
    for field in fields {
        // bindgen appends an underscore to a Rust keyword.
        let member = field.trim_end_matches('_');
        facts.push(Fact::number(
            format!("offset of {name}.{member}"),
            &[name, member],
            format!("offsetof({ty}, {member})"),
            format!("std::mem::offset_of!({name}, {field})"),
        ));
        facts.push(Fact::number(
            format!("size of {name}.{member}"),
            &[name, member],
            format!("sizeof((({ty} *)0)->{member})"),
            format!("size_of_field(|it: &{name}| &raw const it.{field})"),
        ));
    }
    facts
}

fn constant(
    item: &ItemConst,
    enums: &HashSet<String>,
    records: &HashMap<String, Vec<String>>,
) -> Vec<Fact> {
    let name = item.ident.to_string();
    let ty = match &*item.ty {
        Type::Path(ty) => ty
            .path
            .get_ident()
            .map(ToString::to_string)
            .unwrap_or_default(),
        Type::Reference(_) => {
            let (c, rust) = (
                format!("BYTES(NAME, {name})"),
                format!("{name}.to_bytes_with_nul().into()"),
            );
            return vec![Fact {
                needs: vec![name.clone()],
                name,
                c,
                rust,
            }];
        }
        _ => String::new(),
    };
    // Padding has no value in Rust, so an initialiser is compared field by field.
    if let Some(fields) = records.get(&ty) {
        let fact = |field: &String| Fact {
            name: format!("{name}.{field}"),
            needs: vec![name.clone(), field.clone()],
            c: format!("BYTES(NAME, (({ty}){name}).{field})"),
            rust: format!("bytes(&{name}.{field})"),
        };
        return fields.iter().map(fact).collect();
    }
    let rust = if enums.contains(&ty) {
        format!("{name}.0")
    } else {
        name.clone()
    };
    vec![Fact::number(name.clone(), &[&name], name.clone(), rust)]
}

/// A C function that reports the facts whose identifiers are all `declared`.
pub fn c(facts: &[Fact], function: &str, declared: &HashSet<&str>) -> String {
    let known = facts
        .iter()
        .filter(|fact| fact.needs.iter().all(|name| declared.contains(&**name)));
    let body: String = known
        .map(|fact| {
            format!(
                "    {};\n",
                fact.c.replacen("NAME", &format!("{:?}", fact.name), 1)
            )
        })
        .collect();
    format!("#include \"facts.h\"\n\nvoid {function}(report_t report, void *to) {{\n{body}}}\n")
}

/// A Rust array of each fact's name and bytes.
pub fn rust(facts: &[Fact]) -> String {
    let rows: String = facts
        .iter()
        .map(|fact| format!("    ({:?}, {}),\n", fact.name, fact.rust))
        .collect();
    format!("[\n{rows}]\n")
}
