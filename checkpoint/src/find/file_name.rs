//! What the name of a file says about its place in a checkpoint.

const ENDING: &str = ".safetensors";

#[derive(Debug, PartialEq)]
pub struct FileName {
    /// What all the files of one checkpoint share, such as `model` or `model.fp16`.
    pub stem: String,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Whole,
    Index,
    Shard { number: u64, count: u64 },
}

/// Splits `text` around the last `separator`, in any case.
fn split<'a>(text: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    let start = text.to_ascii_lowercase().rfind(separator)?;
    Some((&text[..start], &text[start + separator.len()..]))
}

fn without_ending<'a>(text: &'a str, ending: &str) -> Option<&'a str> {
    split(text, ending).filter(|(_, rest)| rest.is_empty()).map(|(start, _)| start)
}

/// A variant stands before or after the numbers: `model.fp16-00001-of-00002`, or
/// `model-00001-of-00002.fp16`.
fn parse_shard(name: &str) -> Option<FileName> {
    let (before, after) = split(name, "-of-").or_else(|| split(name, "_of_"))?;
    let is_digit = |it: char| it.is_ascii_digit();
    let (start, end) = (before.trim_end_matches(is_digit), after.trim_start_matches(is_digit));
    let (number, count) =
        (before[start.len()..].parse().ok()?, after[..after.len() - end.len()].parse().ok()?);
    let start = start.trim_end_matches(['-', '_', '.']);
    let stem = format!("{}{end}", without_ending(start, ENDING).unwrap_or(start));
    (number <= count).then_some(FileName { stem, role: Role::Shard { number, count } })
}

impl FileName {
    /// Returns `None` for a file that holds neither weights nor their index.
    pub fn parse(name: &str) -> Option<Self> {
        if let Some(name) = without_ending(name, ".json") {
            let (start, variant) = split(name, ".safetensors.index")?;
            let is_index = variant.is_empty() || variant.starts_with('.');
            return is_index.then(|| Self { stem: format!("{start}{variant}"), role: Role::Index });
        }
        let name = without_ending(name, ENDING)?;
        parse_shard(name).or_else(|| Some(Self { stem: name.to_owned(), role: Role::Whole }))
    }
}

#[test]
fn each_spelling_of_a_variant_has_the_same_stem() {
    let shard = Role::Shard { number: 1, count: 2 };
    for (name, stem, role) in [
        ("Qwen2.5-7B.SAFETENSORS", "Qwen2.5-7B", Role::Whole),
        ("best-of-3.safetensors", "best-of-3", Role::Whole),
        ("model.fp16.safetensors", "model.fp16", Role::Whole),
        ("model.safetensors.index.fp16.json", "model.fp16", Role::Index),
        ("model.fp16.safetensors.index.json", "model.fp16", Role::Index),
        ("model.fp16-00001-of-00002.safetensors", "model.fp16", shard),
        ("model-00001-of-000002.fp16.safetensors", "model.fp16", shard),
        ("model.safetensors-00001-of-00002.safetensors", "model", shard),
        ("模型_1_of_2.safetensors", "模型", shard),
    ] {
        assert_eq!(FileName::parse(name), Some(FileName { stem: stem.to_owned(), role }), "{name}");
    }
    for name in ["config.json", "pytorch_model.bin.index.json", "model.safetensors.incomplete"] {
        assert_eq!(FileName::parse(name), None);
    }
}
