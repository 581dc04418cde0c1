//! The built-in host twins: what runs in place of a kernel's AI Core code.

use std::time::Duration;

use npud_shim::{Result, ensure, failure};

use super::running::Running;
use crate::engine::{STEP_BYTES, Step};

/// Runs one step of a launch. Any failure is a device fault.
pub(super) type BuiltIn = fn(&Running<'_>) -> Result<Step>;

pub(super) const BASIC_SYMBOLS: &[&str] = &["add_f32", "nop", "sleep_us", "fault", "hang"];
pub(super) const PROBE_SYMBOLS: &[&str] =
    &["echo_args", "echo_mixed_mix_aic", "echo_mixed_mix_aiv", "copy_bytes", "echo_attributes"];

pub(super) fn find(function: &str) -> Option<BuiltIn> {
    Some(match function {
        "add_f32" => add_f32,
        "nop" => nop,
        "sleep_us" => sleep_us,
        "fault" => fault,
        "hang" => hang,
        "echo_args" => echo_args,
        "echo_mixed" => echo_mixed,
        "copy_bytes" => copy_bytes,
        "copy_mixed" => copy_mixed,
        "echo_attributes" => echo_attributes,
        _ => return None,
    })
}

fn add_f32(launch: &Running<'_>) -> Result<Step> {
    let [out, a, b, count] = launch.words()?;
    let (done, total) = (launch.position, count.saturating_mul(4));
    let len = total.saturating_sub(done).min(STEP_BYTES / 16);
    if len == 0 {
        return Ok(Step::Done);
    }
    // Each piece checks the whole range. Otherwise an overrun could enter the next allocation
    // unnoticed. Arguments in device memory may also change between pieces.
    launch.memory(out, total)?;
    launch.check_readable(a, total)?;
    launch.check_readable(b, total)?;
    let (mut sums, addends) = (launch.read(a + done, len)?, launch.read(b + done, len)?);
    for (sum, addend) in sums.as_chunks_mut().0.iter_mut().zip(addends.as_chunks().0) {
        *sum = (f32::from_le_bytes(*sum) + f32::from_le_bytes(*addend)).to_le_bytes();
    }
    launch.write(out + done, sums)?;
    Ok(if done + len < total { Step::Resume(done + len) } else { Step::Done })
}

fn nop(launch: &Running<'_>) -> Result<Step> {
    launch.words().map(|[_]| Step::Done)
}

fn sleep_us(launch: &Running<'_>) -> Result<Step> {
    let [micros] = launch.words()?;
    Ok(Step::Occupy(Duration::from_micros(micros as u64)))
}

fn fault(launch: &Running<'_>) -> Result<Step> {
    let [tag] = launch.words()?;
    Err(failure!(RT_AICORE_EXCEPTION, "faulted on purpose ({tag})"))
}

fn hang(launch: &Running<'_>) -> Result<Step> {
    launch.words().map(|[_]| Step::Occupy(Duration::MAX))
}

fn echo(launch: &Running<'_>, out: usize, len: usize) -> Result<Step> {
    launch.write(out, launch.first_args(len)?.to_vec()).map(|()| Step::Done)
}

fn echo_args(launch: &Running<'_>) -> Result<Step> {
    let [out, len] = launch.words()?;
    echo(launch, out, len)
}

fn echo_mixed(launch: &Running<'_>) -> Result<Step> {
    let [sync, out, len] = launch.words()?;
    check_sync_address(launch, sync)?;
    echo(launch, out, len)
}

fn check_sync_address(launch: &Running<'_>, sync: usize) -> Result {
    let right = launch.sim.sync_address(launch.chip).is_ok_and(|address| address == sync);
    ensure!(right, RT_AICORE_EXCEPTION, "{sync:#x} is not the chip's sync address");
    Ok(())
}

fn copy_bytes(launch: &Running<'_>) -> Result<Step> {
    let [out, source, total] = launch.words()?;
    copy(launch, out, source, total)
}

fn copy_mixed(launch: &Running<'_>) -> Result<Step> {
    let [sync, out, source, total] = launch.words()?;
    check_sync_address(launch, sync)?;
    copy(launch, out, source, total)
}

fn copy(launch: &Running<'_>, out: usize, source: usize, total: usize) -> Result<Step> {
    let done = launch.position;
    let len = total.saturating_sub(done).min(STEP_BYTES);
    if len == 0 {
        return Ok(Step::Done);
    }
    launch.check_readable(source, total)?;
    launch.memory(out, total)?;
    launch.write(out + done, launch.read(source + done, len)?)?;
    Ok(if done + len < total { Step::Resume(done + len) } else { Step::Done })
}

fn echo_attributes(launch: &Running<'_>) -> Result<Step> {
    let [out] = launch.words()?;
    let count = u32::try_from(launch.attributes.len()).unwrap_or(u32::MAX);
    let words = [&[count], launch.attributes.as_flattened()].concat();
    launch.write(out, words.into_iter().flat_map(u32::to_le_bytes).collect())?;
    Ok(Step::Done)
}
