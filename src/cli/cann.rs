//! Loads the CANN that the operator has chosen.

use std::path::{Path, PathBuf};

use npud_acl::{Functions, LoadError};

#[allow(unsafe_code)]
pub fn load(folder: Option<&Path>) -> Result<(Functions, PathBuf), LoadError> {
    // SAFETY: the operator installed or named this folder, and trusts it as much as this program.
    unsafe { npud_acl::load(folder) }
}
