//! One C program, directly on CANN and under `npud exec`.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use npud_acl::LaunchPath;
use npud_client::VISIBLE_DEVICES;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use super::launches::{STEP_LAUNCHES, STEPS, TURNS, judge_step};
use crate::rig::{Rig, Transport};
use crate::row::{Figures, Skipped};
use crate::samples::Samples;

const SOURCE: &str = include_str!("step.c");

/// A running `step.c`.
struct Program(Child);

impl Program {
    async fn start(command: &mut Command) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut program = Self(command.spawn()?);
        program.time(1).await.map(|_| program)
    }

    /// Returns the microseconds of each step, as the program has measured them.
    async fn time(&mut self, steps: usize) -> Result<Vec<f64>> {
        let (input, output) =
            self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).context("no pipes")?;
        let (mut lines, mut times) = (BufReader::new(output).lines(), Vec::new());
        for _ in 0..steps {
            // A program that has failed says why on its output.
            let _ = input.write_all(b"\n").await;
            let line = lines.next_line().await?.context("the C program has ended")?;
            times.push(
                line.parse::<f64>().ok().with_context(|| format!("the C program: {line}"))? / 1e3,
            );
        }
        Ok(times)
    }
}

pub async fn step(rig: &Rig, transport: Transport) -> Result<Vec<Figures>> {
    let has_path = rig.direct.launch_path() == LaunchPath::HostArgs;
    ensure!(has_path, Skipped("it needs aclrtLaunchKernelWithHostArgs"));
    let folder = npud_process::child::temporary_folder("npud-bench-")?;
    let (path, launches) = (|name| folder.path().join(name), rig.count(STEP_LAUNCHES));
    let function = rig.write_nop(&path("kernel.o"))?;
    std::fs::write(path("step.c"), SOURCE)?;
    let mut compile = Command::new("cc");
    let compiled =
        compile.args(["-O2", "-o", "step", "step.c", "-ldl"]).current_dir(&folder).output().await;
    ensure!(compiled.is_ok_and(|it| it.status.success()), Skipped("it needs a C compiler as `cc`"));
    let library = rig.cann_library(folder.path()).await?;
    let arguments = |device: usize| {
        let words =
            [device.to_string(), "kernel.o".to_owned(), function.to_owned(), launches.to_string()];
        [library.clone().into_os_string()].into_iter().chain(words.map(Into::into))
    };

    let mut direct = Command::new(path("step"));
    direct.args(arguments(rig.device_index)).current_dir(&folder);
    direct.envs(rig.simulator_dir().ok().map(|dir| ("NPUD_SIM_DIR", dir)));
    let (daemon, (_, device)) = (rig.daemon(transport).await?, rig.connect(transport).await?);
    let mut through = npud_process::child::subcommand("exec", &[])?;
    match transport {
        Transport::Unix => through.arg("--socket").arg(daemon.socket()),
        Transport::Tcp => through.arg("--plain-tcp").arg(daemon.tcp_address()?.to_string()),
    };
    let info = device.info().await?;
    through.env(VISIBLE_DEVICES, info.logical_id.unwrap_or(info.id).to_string());
    through.arg("./step").args(arguments(0)).current_dir(&folder);

    let (mut direct, mut through) =
        (Program::start(&mut direct).await?, Program::start(&mut through).await?);
    if rig.simulator_dir().is_ok() {
        rig.slow_down_launches(daemon.pid)?;
        rig.slow_down_launches(direct.0.id().context("the C program has ended")?)?;
    }
    let [mut times, mut floor] = <[Samples; 2]>::default();
    for _ in rig.turns(TURNS) {
        times.push(through.time(rig.count(STEPS)).await?);
        floor.push(direct.time(rig.count(STEPS)).await?);
    }
    Ok(vec![judge_step(rig, Figures::medians(&times, &floor), launches)])
}
