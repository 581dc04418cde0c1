//! What an object and its sidecar say about a kernel, for people to read. A load uses none of it.

use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::FileHeader;
use serde::Serialize;
use serde_json::Value;

/// An input or an output of an operator.
#[derive(Serialize, Debug, PartialEq)]
pub struct Operand {
    pub name: Option<String>,
    pub dtype: Option<String>,
    pub format: Option<String>,
    /// `[-2]` means any shape, and a length of -1 means any length.
    pub shape: Option<Vec<i64>>,
}

/// Returns the sidecar's inputs and its outputs, each in their order.
pub fn operands(sidecar: &str) -> [Vec<Operand>; 2] {
    let json = serde_json::from_str(sidecar.trim_start_matches('\u{feff}')).unwrap_or(Value::Null);
    let describe = |entry: &Value| {
        // An operand that is a list of tensors has one entry for each.
        let entry = entry.get(0).unwrap_or(entry);
        let [name, dtype, format] =
            ["name", "dtype", "format"].map(|key| entry[key].as_str().map(str::to_owned));
        let shape = entry["shape"].as_array().and_then(|it| it.iter().map(Value::as_i64).collect());
        Operand { name, dtype, format, shape }
    };
    ["inputs", "outputs"].map(|key| {
        json["supportInfo"][key].as_array().into_iter().flatten().map(describe).collect()
    })
}

/// The chips whose released objects have this object's ELF flags. A sidecar names no chip.
pub fn socs(object: &[u8]) -> &'static [&'static str] {
    match FileHeader64::<LE>::parse(object).map(|header| header.e_flags(LE).0) {
        Ok(0x8A_0000) => &["310P"],
        Ok(0x93_0000 | 0x94_0000) => &["910B", "910_93"],
        Ok(0x99_0000) => &["950"],
        _ => &[],
    }
}

#[test]
fn operands_keep_their_places_whatever_an_entry_holds() {
    let sidecar =
        r#"{"supportInfo": {"inputs": [null, [{"name": "x", "dtype": "int8", "shape": [-2]}]]}}"#;
    let [inputs, outputs] = operands(&format!("\u{feff}{sidecar}"));
    let text = |it: &str| Some(it.to_owned());
    let second =
        Operand { name: text("x"), dtype: text("int8"), format: None, shape: Some(vec![-2]) };
    assert_eq!((inputs.len(), &inputs[1], outputs.len()), (2, &second, 0));
}
