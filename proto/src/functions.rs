//! Finds a module's function. The daemon and the client share this code.

use crate::v1::Function;
pub use crate::v1::find_function_request::Key as FunctionKey;

const MOST_LISTED: usize = 5;

/// The error message lists the functions that the module does have.
pub fn find_function<'a>(
    functions: &'a [Function],
    key: &FunctionKey,
) -> Result<&'a Function, String> {
    match key {
        FunctionKey::Name(name) => {
            functions.iter().find(|function| function.name == *name).ok_or_else(|| {
                let wanted: String = name.chars().take(200).collect();
                // Function names start with the sidecar's `kernelName`. This metric favours a
                // prefix.
                let mut near: Vec<_> = functions
                    .iter()
                    .map(|function| (strsim::jaro_winkler(&wanted, &function.name), function))
                    .collect();
                near.sort_by(|one, other| other.0.total_cmp(&one.0));
                format!(
                    "the module has no function {wanted:?}; the nearest are {}",
                    list(near.into_iter().map(|(_, it)| it))
                )
            })
        }
        FunctionKey::Entry(entry) => {
            match functions.iter().filter(|function| function.entry == *entry).collect::<Vec<_>>()[..]
            {
                [only] => Ok(only),
                [] => {
                    let entries: std::collections::BTreeSet<_> =
                        functions.iter().take(32).map(|function| function.entry).collect();
                    Err(format!(
                        "the module has no function with the entry {entry}; its entries include {entries:?}"
                    ))
                }
                ref several => Err(format!(
                    "several functions have the entry {entry}, so use a name: {}",
                    list(several.iter().copied())
                )),
            }
        }
    }
}

fn list<'a>(functions: impl Iterator<Item = &'a Function>) -> String {
    functions
        .take(MOST_LISTED)
        .map(|function| format!("{:?}", function.name))
        .collect::<Vec<_>>()
        .join(", ")
}
