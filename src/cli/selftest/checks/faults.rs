//! Aborts, kernels that fault or hang, and a chip that goes away.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use npud_acl::{Context, DeviceMemory, Event, EventKind, Pages, Stream, StreamConfig};

use super::kernels::Loaded;
use super::{COPY, Check, HANG, Need, check, chips};
use crate::cli::selftest::rig::*;

const TO_FAULT: &[Need] = &[Need::Consent, Need::Function(COPY)];

pub const CHECKS: &[Check] = &[
    check("abort", "Once an abort has returned, its stream writes nothing more.", abort)
        .needing(&[Need::Consent]),
    check(
        "hung-kernel",
        "A hung kernel blocks no call and no other stream, and an abort ends it.",
        hung,
    )
    .needing(&[Need::Consent, Need::Function(HANG)]),
    check(
        "fault-reported",
        "By default, a synchronize reports a fault that came before it.",
        reported,
    )
    .needing(TO_FAULT),
    check(
        "fault-stops",
        "In stop-on-failure mode, no task runs and no event completes after a fault.",
        stops,
    )
    .needing(TO_FAULT),
    check("fault-isolated", "A fault leaves the chip's other contexts usable.", isolated)
        .needing(TO_FAULT),
    check(
        "fault-siblings",
        "In stop-on-failure mode, a fault fails its context's other streams.",
        siblings,
    )
    .needing(TO_FAULT)
    .disputed(),
    check("lost-chip", "A lost chip fails a query or a probe with a code that npud knows.", lost)
        .needing(&[Need::Loss]),
];

/// How long work that should never run is given to show itself.
const SETTLING_TIME: Duration = Duration::from_millis(100);

fn abort(rig: &Rig) -> Result<String> {
    const WRITES: u8 = 100;
    let root = rig.open()?;
    let (word, backlog) = (holding(&root, &[0xFF; 64], Pages::Any)?, Backlog::new(&root)?);
    // An abort that finds nothing left to stop shows nothing.
    for copies in [1, 4, 16] {
        let mut stream = stream(&root)?;
        stream.fill(word.range(0, 64)?, 0)?;
        drain(&mut stream)?;
        holds("a write before the abort", &word, &[0; 64])?;
        for value in 1..=WRITES {
            backlog.queue(&mut stream, copies)?;
            stream.fill(word.range(0, 64)?, value)?;
        }
        stream.abort().optional()?;
        let at_return = read(&word, 0, 64)?;
        std::thread::sleep(SETTLING_TIME);
        holds("what the stream had written when the abort returned", &word, &at_return)?;
        drop(stream);
        if at_return[0] < WRITES {
            chips::works(&root)?;
            return Ok(format!("{} of {WRITES} writes had run", at_return[0]));
        }
    }
    unsupported("no verdict: every write had run when the abort returned, in each of 3 tries")
}

fn hung(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    // Never start a kernel that cannot be stopped.
    stream(&root)?.abort().optional()?;
    let (hang, word) =
        (Loaded::by_best_path(rig, &root, HANG)?, holding(&root, &[0; 64], Pages::Any)?);
    let mut stream = stream(&root)?;
    unsafe { stream.staging() }?.write(0, &[1; 64])?;
    hang.launch(&mut stream, &hang.call(&[0])?, 0)?;
    // A call that waits for the kernel never returns, which fails the check as hung.
    let mut meanwhile = || {
        (0..npud_acl::Stream::MOST_TASKS).try_for_each(|_| stream.upload(word.range(0, 64)?, 0))?;
        chips::works(&root).context("while the kernel hung")?;
        std::thread::sleep(SETTLING_TIME);
        ensure!(!stream.poll()?, "{HANG} ended by itself");
        Ok(())
    };
    let meanwhile = meanwhile();
    stream.abort()?;
    meanwhile?;
    drop(stream);
    holds("the target of the copies that the abort dropped", &word, &[0; 64])?;
    chips::works(&root).map(|()| String::new())
}

/// A copy to the null address. The fields drop in the order that the driver needs.
struct Fault {
    stream: Stream,
    _copy: Loaded,
    /// The task behind the kernel would set it to ones.
    witness: DeviceMemory,
    /// The errors of calls behind the kernel. Only the fault itself excuses one.
    refusals: Vec<npud_acl::Error>,
}

impl Fault {
    /// Gives a marker too, which is recorded behind the fault unless the stream refuses it.
    fn provoke(
        rig: &Rig,
        root: &Arc<Context>,
        mut stream: Stream,
    ) -> Result<(Self, Option<Event>)> {
        let (copy, witness) =
            (Loaded::by_best_path(rig, root, COPY)?, holding(root, &[0; 64], Pages::Any)?);
        let marker = match Event::new(stream.context(), EventKind::Progress) {
            Err(error) if error.is_unsupported() => None,
            marker => Some(marker?),
        };
        unsafe { stream.staging() }?.write(4096, &[1; 64])?;
        copy.launch(&mut stream, &copy.call(&[0, witness.address(), 64])?, 0)?;
        // A stream that has stopped already takes no more.
        let mut refusals = Vec::from_iter(stream.upload(witness.range(0, 64)?, 4096).err());
        let marker = marker
            .filter(|marker| stream.record(marker).map_err(|error| refusals.push(error)).is_ok());
        Ok((Self { stream, _copy: copy, witness, refusals }, marker))
    }

    fn wait(&mut self) -> Result<npud_acl::Error> {
        let Err(fault) = drain(&mut self.stream) else {
            bail!("a kernel wrote to the null address, and its stream reports success");
        };
        ensure!(!fault.is_lost_device(), "npud takes it for DEVICE_UNAVAILABLE: {fault}");
        ensure!(!fault.is_kernel_timeout(), "npud takes it for KERNEL_TIMEOUT: {fault}");
        match self.refusals.iter().find(|refusal| refusal.code() != fault.code()) {
            Some(other) => {
                bail!("a call behind the fault has another code than the fault: {other}")
            }
            None => Ok(fault),
        }
    }
}

impl Drop for Fault {
    /// As the daemon does, before it destroys the stream.
    fn drop(&mut self) {
        if self.stream.abort().is_err() {
            let _ = self.stream.synchronize();
        }
    }
}

fn stopping_stream(root: &Context) -> Result<Stream> {
    let mut stream = plain_stream(root, StreamConfig::default())?;
    stream.stop_on_failure().optional().map(|()| stream)
}

fn reported(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (mut fault, _) = Fault::provoke(rig, &root, plain_stream(&root, StreamConfig::default())?)?;
    Ok(fault.wait()?.to_string())
}

fn stops(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (mut fault, marker) = Fault::provoke(rig, &root, stopping_stream(&root)?)?;
    // The daemon polls nothing but the oldest marker, so that must tell of the fault.
    if let Some(marker) = marker {
        let refusal = until(|| marker.poll()).err();
        fault.refusals.push(refusal.context("an event behind the fault completed")?);
    }
    fault.wait()?;
    std::thread::sleep(SETTLING_TIME);
    holds("the target of the copy behind the fault", &fault.witness, &[0; 64])?;
    Ok(String::new())
}

fn isolated(rig: &Rig) -> Result<String> {
    let (root, data) = (rig.open()?, pattern(1, 64));
    let (src, dst) = (holding(&root, &data, Pages::Any)?, holding(&root, &[0; 64], Pages::Any)?);
    let (copy, mut older) = (Loaded::by_best_path(rig, &root, COPY)?, stream(&root)?);
    let (mut fault, _) = Fault::provoke(rig, &root, stream(&root)?)?;
    fault.wait()?;
    let mut others_work = || {
        dst.fill(0, 64, 0)?;
        copy.launch(&mut older, &copy.call(&[dst.address(), src.address(), 64])?, 0)?;
        drain(&mut older)?;
        holds("a kernel's output on an older stream", &dst, &data)?;
        chips::works(&root)
    };
    others_work().context("beside the failed stream")?;
    drop(fault);
    others_work().context("after the failed stream was destroyed").map(|()| String::new())
}

fn siblings(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (word, stream) = (holding(&root, &[0; 64], Pages::Any)?, stopping_stream(&root)?);
    let mut sibling = Stream::new(stream.context(), StreamConfig::default())?;
    sibling.fill(word.range(0, 64)?, 1)?;
    drain(&mut sibling)?;
    holds("the other stream's write before the fault", &word, &[1; 64])?;
    let (mut fault, _) = Fault::provoke(rig, &root, stream)?;
    let code = fault.wait()?.code();
    match sibling.fill(word.range(0, 64)?, 2).and_then(|()| drain(&mut sibling)) {
        Ok(()) => unsupported("another stream of the context went on working"),
        Err(error) if error.code() == code => Ok(String::new()),
        Err(error) => unsupported(format!("another stream failed with another code: {error}")),
    }
}

fn lost(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    root.probe()?;
    let (chip, time) = (rig.acl()?.physical_id(rig.chip()?)?, rig.args.timeout);
    let (start, shown) = (Instant::now(), humantime::format_duration(time));
    eprintln!("Take chip {chip} away now. You have {shown}.");
    let error = loop {
        if let Err(error) = root.memory_info().and_then(|_| root.probe()) {
            break error;
        }
        ensure!(
            start.elapsed() < time,
            "chip {chip} was not taken away: it still works after {shown}"
        );
        std::thread::sleep(SETTLING_TIME);
    };
    rig.tolerate_failed_releases();
    ensure!(error.is_lost_device(), "npud would not take the chip for lost: {error}");
    Ok(error.to_string())
}
