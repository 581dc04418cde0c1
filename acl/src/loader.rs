//! Finds CANN's libraries and fills the function table from them.

use std::ffi::c_void;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::Functions;

/// The current runtime, the library that it replaces, and the library with the `rt*` calls.
const LIBRARIES: [&str; 3] = ["libacl_rt.so", "libascendcl.so", "libruntime.so"];
/// The library with the `aclprof*` calls. If it does not load, only those calls are missing.
const PROFILER_LIBRARY: &str = "libmsprofiler.so";
const USUAL_ROOTS: [&str; 2] =
    ["/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"];
/// Huawei's `set_env.sh` points these at the toolkit.
const ROOT_VARIABLES: [&str; 2] = ["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"];
/// CANN looks under these for the packages that it sends to a chip when it opens that chip.
const PACKAGE_VARIABLES: [&str; 2] = ["ASCEND_HOME_PATH", "ASCEND_AICPU_PATH"];

/// Why CANN could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("found no CANN: there is no libacl_rt.so or libascendcl.so in {}", list(.searched))]
    NotFound { searched: Vec<PathBuf> },
    #[error("{} holds CANN's link-time stubs, which do nothing; use the toolkit's lib64", .0.display())]
    Stubs(PathBuf),
    #[error(
        "could not load {}: {reason}. CANN's lib64 and the driver's \
         (/usr/local/Ascend/driver/lib64/driver and common) must be on LD_LIBRARY_PATH",
        .path.display()
    )]
    Library { path: PathBuf, reason: String },
}

fn list(folders: &[PathBuf]) -> String {
    let folders: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
    folders.join(", ")
}

/// Loads CANN from `folder` (the toolkit or its `lib64`), or else from the usual install places.
/// Returns the table, and the folder that it came from.
///
/// # Safety
///
/// The libraries that are found must really be CANN's. Their initialisers run, and their functions
/// are called with the signatures in `abi.tsv`.
pub unsafe fn load(folder: Option<&Path>) -> Result<(Functions, PathBuf), LoadError> {
    let folder = find(folder)?;
    let mut libraries = LIBRARIES
        .iter()
        .map(|name| folder.join(name))
        .filter(|path| path.exists())
        .map(open)
        .collect::<Result<Vec<_>, _>>()?;
    libraries.extend(open(folder.join(PROFILER_LIBRARY)).ok());
    // CANN starts threads of its own, so it is never unloaded.
    let libraries = libraries.leak();
    let lookup = |name: &str| {
        libraries.iter().find_map(|library| {
            // SAFETY: the symbol is only taken as an address.
            unsafe { library.get::<*const c_void>(name) }.ok().map(|symbol| *symbol)
        })
    };
    // SAFETY: these are CANN's libraries, and they stay loaded.
    Ok((unsafe { Functions::resolve(lookup) }, folder))
}

/// Like [`load`], for a program of npud's own. A service has not run Huawei's `set_env.sh`, so this
/// also sets the variables by which CANN finds its device packages, unless they are set.
///
/// # Safety
///
/// As for [`load`]. In addition, no other thread may be using the C library's environment.
pub unsafe fn load_with_packages(folder: Option<&Path>) -> Result<(Functions, PathBuf), LoadError> {
    let folder = find(folder)?;
    if let Some(toolkit) = toolkit_of(&folder) {
        let is_unset = |name: &&str| std::env::var_os(name).is_none_or(|value| value.is_empty());
        for name in PACKAGE_VARIABLES.into_iter().filter(is_unset) {
            // SAFETY: the caller's promise. CANN has not started its own threads yet.
            unsafe { std::env::set_var(name, &toolkit) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { load(Some(&folder)) }
}

/// Returns the toolkit whose `lib64`, or whose `ARCH-linux/lib64`, is `libraries`.
pub fn toolkit_of(libraries: &Path) -> Option<PathBuf> {
    let libraries = std::path::absolute(libraries).ok().filter(|it| it.ends_with("lib64"))?;
    let is_for_one_architecture = |folder: &&Path| folder.to_string_lossy().ends_with("-linux");
    libraries.ancestors().skip(1).find(|it| !is_for_one_architecture(it)).map(Path::to_owned)
}

fn find(folder: Option<&Path>) -> Result<PathBuf, LoadError> {
    let searched = candidates(folder);
    let holds_cann =
        |folder: &&PathBuf| LIBRARIES[..2].iter().any(|name| folder.join(name).exists());
    let Some(folder) = searched.iter().find(holds_cann) else {
        return Err(LoadError::NotFound { searched });
    };
    if folder.components().any(|part| part.as_os_str() == "devlib") {
        return Err(LoadError::Stubs(folder.clone()));
    }
    Ok(folder.clone())
}

fn candidates(folder: Option<&Path>) -> Vec<PathBuf> {
    if let Some(folder) = folder {
        return vec![folder.to_owned(), folder.join("lib64")];
    }
    let mut folders: Vec<_> = ROOT_VARIABLES
        .iter()
        .filter_map(std::env::var_os)
        .filter(|root| !root.is_empty())
        .map(PathBuf::from)
        .chain(USUAL_ROOTS.iter().map(PathBuf::from))
        .map(|root| root.join("lib64"))
        .collect();
    folders.dedup();
    folders
}

fn open(path: PathBuf) -> Result<Library, LoadError> {
    // A relative path with no slash would make dlopen search other folders.
    let path = std::path::absolute(&path).unwrap_or(path);
    // SAFETY: loading runs the library's initialisers, and the operator trusts CANN's.
    unsafe { Library::new(&path) }.map_err(|error| {
        let reason =
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        LoadError::Library { path, reason }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(folder: &Path) -> String {
        // SAFETY: the folder holds no library that can be opened.
        unsafe { load(Some(folder)) }.err().expect("a refusal").to_string()
    }

    #[test]
    fn a_damaged_library_is_named_with_the_linkers_reason() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("libascendcl.so"), [0; 4096]).unwrap();
        let message = refusal(folder.path());
        assert!(message.contains("libascendcl.so") && message.contains("invalid ELF"), "{message}");
    }

    #[test]
    fn the_toolkit_is_above_its_libraries() {
        for libraries in ["/opt/cann/lib64", "/opt/cann/lib64/", "/opt/cann/aarch64-linux/lib64"] {
            assert_eq!(toolkit_of(Path::new(libraries)), Some("/opt/cann".into()), "{libraries}");
        }
        assert_eq!(toolkit_of(Path::new("/opt/libraries")), None);
    }

    #[test]
    fn link_time_stubs_are_never_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let stubs = folder.path().join("devlib");
        std::fs::create_dir(&stubs).unwrap();
        std::fs::write(stubs.join("libascendcl.so"), "").unwrap();
        assert!(refusal(&stubs).contains("stubs"));
    }
}
