//! Starts a private daemon on the same library, and uses it as a client would.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use npud_client::{Argument, Client, Comparison, Device, Launch, Reason, Signal, Transfer, Wait};
use npud_process::Daemon;

use super::{COPY, Check, Need, check};
use crate::objects::Objects;
use crate::rig::{Rig, pattern, same, unsupported};

pub const CHECKS: &[Check] = &[
    check("daemon-memory", |rig| with_daemon(rig, memory))
        .claims("A daemon allocates, copies, signals, cancels and stops."),
    check("daemon-sharing", |rig| with_daemon(rig, sharing))
        .claims("A client attaches a daemon's buffer, and publishes its own."),
    check("daemon-kernel", |rig| {
        with_daemon(rig, async |client, device| kernel(rig, client, device).await)
    })
    .claims("A daemon loads, launches and times a kernel.")
    .needs(&[Need::Function(COPY)]),
];

#[tokio::main(flavor = "current_thread")]
async fn with_daemon(
    rig: &Rig,
    job: impl AsyncFnOnce(&Client, &Device) -> Result<()>,
) -> Result<String> {
    let mut command = Daemon::command(&rig.program.config_variables)?;
    match &rig.args.cann_dir {
        Some(folder) => command.arg("--cann-dir").arg(folder),
        None => command.args(rig.args.sim.then_some("--sim")),
    };
    let daemon = Daemon::start(&mut command, rig.folder).await?;
    let client = daemon.connect().await?;
    let first = client.devices().await?.first().context("the daemon has no chip")?.id;
    let outcome = job(&client, &client.physical_device(rig.args.device.unwrap_or(first))).await;
    drop(client);
    let log = daemon.stop().await;
    outcome?;
    match log?.lines().find(|line| line.contains(" ERROR ") || line.contains("could not")) {
        Some(line) => bail!("the daemon logged: {line}"),
        None => Ok(String::new()),
    }
}

async fn memory(client: &Client, device: &Device) -> Result<()> {
    // More than a stream's staging memory.
    const SIZE: usize = 5 << 20;
    let (data, size) = (pattern(1, SIZE), SIZE as u64);
    let (src, dst) = (device.allocate(size).await?, device.allocate(size + 64).await?);
    same("new memory", &dst.read(size - 64, 128).await?, &[0; 128])?;
    let mut host = device.allocate_host(size).await?;
    host.copy_from_slice(&data);
    src.write_from(0, &host).await?;

    let (writer, reader) = (device.create_stream().await?, device.create_stream().await?);
    let word = dst.at(size);
    let woken = reader.wait(Wait::until(word, Comparison::Eq, 3)).await?;
    let seen = reader.read(dst.at(size - 4096), 4096).await?;
    writer.signal(Signal::set(word, 1)).await?;
    writer.put_signal(&[Transfer::new(&dst, &src, size)], Signal::add(word, 2)).await?;
    woken.await?;
    same("a read behind a signal", &seen.await?, &data[SIZE - 4096..])?;

    client.copy(&[Transfer::new(dst.at(1), src.at(6), 1000)]).await?;
    dst.fill(2001, 500_000, 0xC3).await?;
    let mut expected = data.clone();
    expected[1..1001].copy_from_slice(&data[6..1006]);
    expected[2001..502_001].fill(0xC3);
    same("after a copy and a fill", &dst.read_into(0, host).await?, &expected)?;

    let endless = reader.wait(Wait::until(word, Comparison::Eq, 0)).await?;
    reader.cancel().await;
    ensure!(endless.await.is_err(), "a cancelled wait succeeded");
    reader.acknowledge();
    same("a read after a cancel", &reader.read(&src, 64).await?.await?, &data[..64])
}

async fn sharing(client: &Client, device: &Device) -> Result<()> {
    const SIZE: usize = 5000;
    let (down, up, size) = (pattern(1, SIZE), pattern(2, SIZE), SIZE as u64);
    let buffer = device.allocate_shareable(size).await?;
    buffer.write(0, down.clone()).await?;
    let mapping = match buffer.attach().await {
        Err(error)
            if matches!(
                error.known_reason(),
                Some(Reason::NotInHostPidNamespace | Reason::Unsupported)
            ) =>
        {
            return unsupported(error);
        }
        mapping => mapping?,
    };
    same("the attached buffer", &mapping.read(0, size).await?, &down)?;

    let own = device.allocate_local(size).await?;
    own.write(0, up.clone()).await?;
    let mut publication = device.publish(own, None, Vec::new()).await?;
    client.copy(&[Transfer::new(&buffer, publication.buffer(), size)]).await?;
    same("a copy from published memory", &mapping.read(0, size).await?, &up)?;
    publication.withdraw(None).await?;
    mapping.detach().await?;
    Ok(buffer.free().await?)
}

async fn kernel(rig: &Rig<'_>, client: &Client, device: &Device) -> Result<()> {
    const SIZE: usize = 256;
    let objects = Objects::read(rig.args)?;
    let (object, symbol) = objects.find(COPY)?;
    let module = device.load_module(object.bytes.clone(), object.sidecar.as_deref()).await?;
    let (copy, data, size) = (module.function(&symbol.name)?, pattern(1, SIZE), SIZE as u64);
    let dst = device.allocate(size).await?;
    let launch = Launch::new(&copy, 1)
        .args(copy.takes_sync_address().then(Argument::sync_address))
        .arg(&dst)
        .arg(Argument::tiling(data.clone()))
        .arg(size)
        .repeat(3);
    let times = client.time(launch).await?;
    ensure!(times.len() == 3 && !times.contains(&Duration::ZERO), "3 runs took {times:?}");
    same("the kernel's output", &dst.read(0, size).await?, &data)
}
