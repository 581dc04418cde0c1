//! Aborts, kernels that fault or hang, and a lost chip.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use npud_acl::{Context, DeviceMemory, Event, EventKind, Stream, StreamConfig};

use super::host_memory::staging;
use super::{COPY, Check, HANG, Need, check, chips};
use crate::objects::Loaded;
use crate::rig::*;

const TO_FAULT: &[Need] = &[Need::Disruptive, Need::Function(COPY)];

pub const CHECKS: &[Check] = &[
    check("abort", abort)
        .claims("Once an abort has returned, its stream writes nothing more.")
        .needs(&[Need::Disruptive]),
    check("hung-kernel", hung)
        .claims("A hung kernel blocks no call and no other stream, and an abort ends it.")
        .needs(&[Need::Disruptive, Need::Function(HANG)]),
    check("fault-reported", reported)
        .claims("By default, a synchronize reports a fault that came before it.")
        .needs(TO_FAULT),
    check("fault-continues", continues)
        .claims("By default, later tasks run after a fault, and only one synchronize reports it.")
        .needs(TO_FAULT),
    check("fault-stops", stops)
        .claims("In stop-on-failure mode, no task runs and no event completes after a fault.")
        .needs(TO_FAULT),
    check("fault-task", names_task)
        .claims("The exception callback names the faulted task by the id that its launch got.")
        .needs(TO_FAULT),
    check("fault-isolated", isolated)
        .claims("A fault leaves the chip's other contexts usable.")
        .needs(TO_FAULT),
    check("fault-after-abort", after_abort)
        .claims("A fault whose stream is aborted at once does not hide a later fault from a poll.")
        .needs(TO_FAULT),
    check("fault-siblings", siblings)
        .claims("In stop-on-failure mode, a fault fails its context's other streams.")
        .needs(TO_FAULT)
        .disputed(),
    check("lost-chip", lost)
        .claims("A lost chip fails a query or a probe with a code that npud knows.")
        .needs(&[Need::Loss]),
];

/// How long a check waits to see whether work runs that should never run.
const SETTLING_TIME: Duration = Duration::from_millis(100);

fn abort(rig: &Rig) -> Result<String> {
    const WRITES: u8 = 100;
    let root = rig.open()?;
    let (word, backlog) = (memory_with(&root, &[0xFF; 64])?, Backlog::new(&root)?);
    // An abort proves nothing if the work had already finished, so retry with more work.
    for copies in [1, 4, 16] {
        let mut stream = stream(&root)?;
        stream.fill(word.range(0, 64)?, 0)?;
        drain(&mut stream)?;
        expect_bytes("a write before the abort", &word, &[0; 64])?;
        for value in 1..=WRITES {
            backlog.queue(&mut stream, copies)?;
            stream.fill(word.range(0, 64)?, value)?;
        }
        stream.abort().optional()?;
        let at_return = read(&word, 0, 64)?;
        std::thread::sleep(SETTLING_TIME);
        expect_bytes("what the stream had written when the abort returned", &word, &at_return)?;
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
    let (hang, word) = (Loaded::by_best_path(rig, &root, HANG)?, memory_with(&root, &[0; 64])?);
    let mut stream = stream(&root)?;
    staging(&mut stream)?.write(0, &[1; 64])?;
    hang.launch(&mut stream, &hang.call(&[0])?, 0)?;
    // A call that waits for the kernel never returns, which fails the check as hung.
    let mut meanwhile = || {
        (0..Stream::MOST_TASKS).try_for_each(|_| stream.upload(word.range(0, 64)?, 0))?;
        chips::works(&root).context("while the kernel hung")?;
        std::thread::sleep(SETTLING_TIME);
        ensure!(!stream.poll()?, "{HANG} ended by itself");
        Ok(())
    };
    let meanwhile = meanwhile();
    stream.abort()?;
    meanwhile?;
    drop(stream);
    expect_bytes("the target of the copies that the abort dropped", &word, &[0; 64])?;
    chips::works(&root).map(|()| String::new())
}

/// A copy to the null address. The fields drop in the order that the driver needs.
struct Fault {
    stream: Stream,
    _copy: Loaded,
    /// The task after the kernel would fill this memory with ones.
    target: DeviceMemory,
    /// The errors of the calls after the kernel. Each must have the code of the fault itself.
    refusals: Vec<npud_acl::Error>,
    /// The id of the faulting task, if CANN reports it.
    task: Option<u32>,
}

impl Fault {
    /// Also returns an event that is recorded after the fault, unless the stream refuses that.
    fn cause(rig: &Rig, root: &Arc<Context>, mut stream: Stream) -> Result<(Self, Option<Event>)> {
        let (copy, target) = (Loaded::by_best_path(rig, root, COPY)?, memory_with(root, &[0; 64])?);
        let marker = match Event::new(stream.context(), EventKind::Progress) {
            Err(error) if error.is_unsupported() => None,
            marker => Some(marker?),
        };
        staging(&mut stream)?.write(4096, &[1; 64])?;
        copy.launch(&mut stream, &copy.call(&[0, target.address(), 64])?, 0)?;
        let task = stream.newest_task();
        // A stream that has already stopped refuses new tasks.
        let mut refusals = Vec::from_iter(stream.upload(target.range(0, 64)?, 4096).err());
        let marker = marker
            .filter(|marker| stream.record(marker).map_err(|error| refusals.push(error)).is_ok());
        Ok((Self { stream, _copy: copy, target, refusals, task }, marker))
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
    /// The daemon also aborts a stream before it destroys the stream.
    fn drop(&mut self) {
        if self.stream.abort().is_err() {
            let _ = self.stream.synchronize();
        }
    }
}

/// Faults a kernel on a new stream, and then destroys that stream.
pub fn cause_fault(rig: &Rig, root: &Arc<Context>) -> Result<()> {
    Fault::cause(rig, root, stream(root)?)?.0.wait().map(drop)
}

fn stopping_stream(root: &Context) -> Result<Stream> {
    let mut stream = plain_stream(root, StreamConfig::default())?;
    stream.stop_on_failure().optional().map(|()| stream)
}

fn reported(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (mut fault, _) = Fault::cause(rig, &root, plain_stream(&root, StreamConfig::default())?)?;
    Ok(fault.wait()?.to_string())
}

fn continues(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (mut fault, _) = Fault::cause(rig, &root, plain_stream(&root, StreamConfig::default())?)?;
    fault.wait()?;
    drain(&mut fault.stream).context("the fault was reported again")?;
    ensure!(read(&fault.target, 0, 64)? != [0; 64], "the copy behind the fault did not run");
    Ok(String::new())
}

fn stops(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (mut fault, marker) = Fault::cause(rig, &root, stopping_stream(&root)?)?;
    // The daemon polls only the oldest marker, so that marker must report the fault.
    if let Some(marker) = marker {
        let refusal = until(|| marker.poll()).err();
        fault.refusals.push(refusal.context("an event behind the fault completed")?);
    }
    fault.wait()?;
    std::thread::sleep(SETTLING_TIME);
    expect_bytes("the target of the copy behind the fault", &fault.target, &[0; 64])?;
    Ok(String::new())
}

fn names_task(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    root.acl().watch_failed_tasks().optional()?;
    let (mut fault, _) = Fault::cause(rig, &root, stream(&root)?)?;
    let missing = npud_acl::Error::Missing { function: "aclrtGetThreadLastTaskId" };
    let task = fault.task.ok_or(missing).optional()?;
    fault.wait()?;
    let named = fault.stream.failed_task();
    ensure!(named == Some(task), "task {task} has faulted, but the callback has named {named:?}");
    Ok(String::new())
}

fn isolated(rig: &Rig) -> Result<String> {
    let (root, data) = (rig.open()?, pattern(1, 64));
    let (src, dst) = (memory_with(&root, &data)?, memory_with(&root, &[0; 64])?);
    let (copy, mut older) = (Loaded::by_best_path(rig, &root, COPY)?, stream(&root)?);
    let (mut fault, _) = Fault::cause(rig, &root, stream(&root)?)?;
    fault.wait()?;
    let mut others_work = || {
        dst.fill(0, 64, 0)?;
        copy.launch(&mut older, &copy.call(&[dst.address(), src.address(), 64])?, 0)?;
        drain(&mut older)?;
        expect_bytes("a kernel's output on an older stream", &dst, &data)?;
        chips::works(&root)
    };
    others_work().context("beside the failed stream")?;
    drop(fault);
    others_work().context("after the failed stream was destroyed").map(|()| String::new())
}

/// The runtime's monitor reads only the oldest error, and stops there if that stream has gone.
fn after_abort(rig: &Rig) -> Result<String> {
    /// The monitor looks for errors once a second.
    const REPORTING_TIME: Duration = Duration::from_secs(3);
    let root = rig.open()?;
    let unseen = Fault::cause(rig, &root, stream(&root)?)?;
    // The kernel must have faulted, but nothing may have asked its stream.
    std::thread::sleep(SETTLING_TIME / 10);
    drop(unseen);
    let (mut fault, start) = (Fault::cause(rig, &root, stream(&root)?)?.0, Instant::now());
    while matches!(fault.stream.poll(), Ok(false)) {
        ensure!(start.elapsed() < REPORTING_TIME, "no poll has reported the second fault");
        std::thread::sleep(SETTLING_TIME / 10);
    }
    fault.wait().map(|_| String::new())
}

fn siblings(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    let (word, stream) = (memory_with(&root, &[0; 64])?, stopping_stream(&root)?);
    let mut sibling = Stream::new(stream.context(), StreamConfig::default())?;
    sibling.fill(word.range(0, 64)?, 1)?;
    drain(&mut sibling)?;
    expect_bytes("the other stream's write before the fault", &word, &[1; 64])?;
    let (mut fault, _) = Fault::cause(rig, &root, stream)?;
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
