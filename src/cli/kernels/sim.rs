//! `npud sim`

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::cli::libraries;

const LIBRARY: &str = "libnpud_sim.so";
/// The libraries of CANN that torch_npu loads, and that C programs link.
const CANN_LIBRARIES: [&str; 11] = [
    "libascendcl.so",
    "libacl_rt.so",
    "libruntime.so",
    "libacl_op_compiler.so",
    "libacl_tdt_channel.so",
    "libge_runner.so",
    "libgraph.so",
    "libhccl.so",
    "libmsprofiler.so",
    "libnnopbase.so",
    "libopapi.so",
];
/// torch_npu wants these, if `ASCEND_HOME_PATH` names the folder.
const FOLDERS: [&str; 4] = ["lib64", "opp", "runtime", "compiler"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a CANN folder whose libraries are the simulator, for torch_npu and for C programs
    ///
    /// Put DIR/lib64 on LD_LIBRARY_PATH. Processes with the same NPUD_SIM_DIR share their chips.
    Cann {
        /// The folder to write. It may be one that this command has written before
        #[arg(short, long, value_name = "DIR")]
        output: PathBuf,
    },
    /// Write a kernel object that names the simulator's built-in kernels
    Kernels {
        /// Where to write the object
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// Name these functions instead, for your own host twins
        names: Vec<String>,
    },
}

pub fn run(command: Command) -> Result<()> {
    let (output, written) = match &command {
        Command::Cann { output } => (output, write_cann(&libraries::find(LIBRARY)?, output)),
        Command::Kernels { output, names } => (output, write_kernels(names, output)),
    };
    written.with_context(|| format!("could not write {}", output.display()))
}

fn write_kernels(names: &[String], output: &Path) -> Result<()> {
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let object = if names.is_empty() {
        npud_sim::kernel_object()
    } else {
        npud_sim::kernel_object_naming(&names)
    };
    Ok(fs::write(output, object)?)
}

fn write_cann(library: &Path, output: &Path) -> Result<()> {
    let (libraries, mut absent) = (output.join(FOLDERS[0]), Vec::new());
    for link in CANN_LIBRARIES.map(|name| libraries.join(name)) {
        match fs::read_link(&link) {
            Ok(target) if target == Path::new(LIBRARY) => {}
            Err(error) if error.kind() == ErrorKind::NotFound => absent.push(link),
            Err(error) if error.kind() != ErrorKind::InvalidInput => return Err(error.into()),
            _ => bail!("{} exists, and this command did not write it", link.display()),
        }
    }
    FOLDERS.iter().try_for_each(|folder| fs::create_dir_all(output.join(folder)))?;
    // A running program may have the old library mapped, so it is replaced and not overwritten.
    let copy = libraries.join(format!("{LIBRARY}.{}", std::process::id()));
    let copied = fs::copy(library, &copy).and_then(|_| fs::rename(&copy, libraries.join(LIBRARY)));
    copied.inspect_err(|_| drop(fs::remove_file(&copy)))?;
    Ok(absent.iter().try_for_each(|link| symlink(LIBRARY, link))?)
}
