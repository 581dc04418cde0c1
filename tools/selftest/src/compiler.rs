//! Builds the selftest's kernels with CANN's compiler.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::objects::Objects;
use crate::rig::{Rig, unsupported};

const SOURCE: &str = include_str!("kernels.cce");
/// Where the releases of the toolkit have their compiler.
const FOLDERS: [&str; 3] = ["bin", "compiler/ccec_compiler/bin", "tools/bisheng_compiler/bin"];
const COMPILE: [&str; 6] = ["-c", "-O2", "-std=c++17", "-x", "cce", "--cce-aicore-only"];
const LINK: [&str; 4] = ["-m", "aicorelinux", "-Ttext=0", "-static"];

/// One object: its name, its sidecar's magic, and the architecture and the macro of each part.
struct Recipe(&'static str, &'static str, &'static [(&'static str, &'static str)]);

fn recipes(soc_name: &str) -> Option<&'static [Recipe]> {
    const VECTOR: &str = "RT_DEV_BINARY_MAGIC_ELF_AIVEC";
    const AI_CORE: &str = "RT_DEV_BINARY_MAGIC_ELF";
    let is = |starts: &[&str]| starts.iter().any(|start| soc_name.starts_with(start));
    if is(&["Ascend910B", "Ascend910_93"]) {
        Some(&[
            Recipe("plain", VECTOR, &[("dav-c220-vec", "NPUD_PLAIN")]),
            Recipe(
                "mixed",
                AI_CORE,
                &[("dav-c220-cube", "NPUD_MIXED_CUBE"), ("dav-c220-vec", "NPUD_MIXED_VECTOR")],
            ),
        ])
    } else if is(&["Ascend950", "Ascend910_95"]) {
        Some(&[Recipe("plain", VECTOR, &[("dav-c310-vec", "NPUD_PLAIN")])])
    } else if is(&["Ascend310P"]) {
        Some(&[Recipe("plain", AI_CORE, &[("dav-m200", "NPUD_PLAIN")])])
    } else {
        None
    }
}

/// Leaves the objects in the run's folder for built kernels. A failure says nothing about the
/// assumptions of the daemon, so it makes the check unsupported.
pub fn build(rig: &Rig) -> Result<String> {
    let (soc_name, libraries) = (rig.acl()?.soc_name().unwrap_or_default(), rig.load_cann()?.1);
    let output = rig.args.built.as_deref().context("there is no folder for the kernels")?;
    let Some(recipes) = recipes(&soc_name) else {
        return unsupported(format!("npud does not know how to compile for {soc_name:?}"));
    };
    let toolkit = npud_acl::toolkit_of(&libraries).unwrap_or(libraries);
    let has_compiler = |folder: &PathBuf| folder.join("ccec").exists();
    let Some(tools) = FOLDERS.iter().map(|folder| toolkit.join(folder)).find(has_compiler) else {
        return unsupported(format!("{} has no compiler (ccec)", toolkit.display()));
    };
    fs::write(rig.folder.join("kernels.cce"), SOURCE)?;
    for recipe in recipes {
        let built = build_one(recipe, &tools, rig.folder, output);
        built.or_else(|error| unsupported(format!("{error:#}")))?;
    }
    Ok(format!("with {}", tools.join("ccec").display()))
}

fn build_one(recipe: &Recipe, tools: &Path, scratch: &Path, output: &Path) -> Result<()> {
    let Recipe(name, magic, parts) = recipe;
    let mut link = Command::new(tools.join("ld.lld"));
    link.args(LINK);
    for (architecture, defined) in *parts {
        let (mut compile, part) = (Command::new(tools.join("ccec")), format!("{defined}.part"));
        compile.args(COMPILE).arg(format!("--cce-aicore-arch={architecture}"));
        run(compile.args(["-D", defined, "kernels.cce", "-o", &part]), scratch)?;
        link.arg(part);
    }
    let (object, sidecar) = (format!("{name}.o"), format!("{name}.json"));
    run(link.args(["-o", &object]), scratch)?;
    fs::write(scratch.join(&sidecar), serde_json::json!({ "magic": magic }).to_string())?;
    Objects::read_one(&scratch.join(&object))?;
    [sidecar, object].iter().try_for_each(|it| Ok(fs::rename(scratch.join(it), output.join(it))?))
}

fn run(command: &mut Command, folder: &Path) -> Result<()> {
    let program = Path::new(command.get_program()).display().to_string();
    let output = command.current_dir(folder).output();
    let output = output.with_context(|| format!("could not run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let start: Vec<_> = complaint.lines().take(5).collect();
    ensure!(output.status.success(), "{program} ended with {}: {}", output.status, start.join(" "));
    Ok(())
}
