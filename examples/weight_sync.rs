//! A trainer sends each step's weights to four rollout workers, each a process of its own.
//!
//! Every worker has two slots, so the trainer fills one while the worker still reads the other.
//! Two signals carry all the order: `ready` says which step a worker has been sent, and `done` says
//! which step each worker has finished with.
//!
//! ```sh
//! npud serve --sim --sim-devices 5 --socket /tmp/npud.sock &
//! NPUD_SOCKET=/tmp/npud.sock cargo run --example weight_sync
//! ```

use std::time::Duration;

use anyhow::{Result, ensure};
use npud_client::{Client, Comparison, Signal, Symmetric, Team, TeamShape};
use tokio::process::Command;

const TRAINER: u32 = 0;
const WORKERS: u32 = 4;
const STEPS: u16 = 20;
const WEIGHTS: u32 = 1 << 18;
const PATIENCE: Duration = Duration::from_secs(60);

/// The same offsets on every PE.
struct Layout {
    slots: [Symmetric<f32>; 2],
    ready: Symmetric<i32>,
    done: Symmetric<i32>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // Outside this workspace, the client's feature `sim` does this.
    npud_client::use_simulator(npud_sim::join);
    if let [_, team, pe] = &std::env::args().collect::<Vec<_>>()[..] {
        let (team, layout) = join(team, pe.parse()?).await?;
        return roll_out(team, layout).await;
    }
    let name = format!("weight-sync-{}", std::process::id());
    let mut workers = Vec::new();
    for pe in 1..=WORKERS {
        workers.push(
            Command::new(std::env::current_exe()?)
                .args([&name, &pe.to_string()])
                .kill_on_drop(true)
                .spawn()?,
        );
    }
    let (team, layout) = join(&name, TRAINER).await?;
    train(team, layout).await?;
    for mut worker in workers {
        ensure!(worker.wait().await?.success(), "a worker failed");
    }
    println!("trainer: all {WORKERS} workers have had {STEPS} steps");
    Ok(())
}

async fn join(name: &str, pe: u32) -> Result<(Team, Layout)> {
    let client = Client::connect().await?;
    let chips = client.devices().await?;
    let device = client.physical_device(chips[pe as usize % chips.len()].id);
    let shape = TeamShape { pe_count: 1 + WORKERS, heap_bytes: 4 << 20 };
    let team = device.join_team(name, pe, shape, PATIENCE).await?.with_timeout(PATIENCE);
    let slots = [team.allocate(WEIGHTS.into()).await?, team.allocate(WEIGHTS.into()).await?];
    let (ready, done) = (team.allocate(1).await?, team.allocate(shape.pe_count.into()).await?);
    Ok((team, Layout { slots, ready, done }))
}

fn weights_of(step: u16) -> Vec<f32> {
    (0..=u16::MAX)
        .cycle()
        .take(WEIGHTS as usize)
        .map(|index| f32::from(index) + f32::from(step) / 32.0)
        .collect()
}

/// All of this is only queued, so the trainer would be computing its next step meanwhile. If a
/// worker dies, the wait for it fails and names it.
async fn train(team: Team, Layout { slots, ready, done }: Layout) -> Result<()> {
    for step in 1..=STEPS {
        let slot = slots[usize::from(step % 2)];
        team.put_nbi(TRAINER, slot, &weights_of(step)).await?;
        for worker in 1..=WORKERS {
            // The worker's slot still holds the step before last.
            team.wait_until_nbi(done.element(worker.into()), Comparison::Ge, i32::from(step) - 2)
                .await?;
            team.put_signal_nbi(
                worker,
                slot,
                slot,
                Signal::set(team.at(worker, ready), step.into()),
            )
            .await?;
        }
    }
    Ok(team.finalize().await?)
}

async fn roll_out(team: Team, Layout { slots, ready, done }: Layout) -> Result<()> {
    // The worker's own kernels would use `heap.address() + slot.offset()`.
    let heap = team.heap().attach().await?;
    for step in 1..=STEPS {
        let slot = slots[usize::from(step % 2)];
        team.wait_until(ready, Comparison::Ge, step.into()).await?;
        let weights = heap.read(slot.offset(), slot.size_bytes()).await?;
        ensure!(
            weights == bytemuck::cast_slice::<f32, u8>(&weights_of(step)),
            "step {step} has the wrong weights"
        );
        team.signal_nbi(Signal::set(team.at(TRAINER, done.element(team.pe().into())), step.into()))
            .await?;
    }
    println!("worker {}: checked {STEPS} steps", team.pe());
    heap.detach().await?;
    Ok(team.finalize().await?)
}
