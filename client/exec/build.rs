//! Turns `not-carried.txt` into one call of a macro for each function.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    // The library's threads outlive a dlclose, so its code has to stay mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=not-carried.txt");
    let (mut calls, mut returns) = (String::new(), "");
    let list = fs::read_to_string("not-carried.txt")?;
    for word in list.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace) {
        match word.strip_suffix(':') {
            Some(kind) => returns = kind,
            None => calls += &format!("not_carried!({word}, {returns});\n"),
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("not_carried.rs"), calls)?)
}
