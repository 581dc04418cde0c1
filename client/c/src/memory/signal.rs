//! Signal words: each is an `int32_t` in a buffer, at a multiple of 4 bytes.

use std::ffi::c_char;

use futures_util::future::select_all;
use npud_client::{Comparison, Quorum, Signal, Wait};

use super::buffer::npud_buffer;
use crate::boundary::arguments::{Output, array, check_array, optional_text};
use crate::boundary::error::{Error, Result, npud_status, report};
use crate::boundary::handles::{self, call, run_until};
use crate::boundary::time;

/// How a signal changes its word: `NPUD_SIGNAL_SET` or `NPUD_SIGNAL_ADD`.
pub type npud_signal_op = u32;
pub const NPUD_SIGNAL_SET: npud_signal_op = 1;
/// The sum wraps around on overflow.
pub const NPUD_SIGNAL_ADD: npud_signal_op = 2;

/// How a word, on the left, is compared with a value: one of `NPUD_CMP_*`. Both are signed.
pub type npud_comparison = u32;
pub const NPUD_CMP_EQ: npud_comparison = 1;
pub const NPUD_CMP_NE: npud_comparison = 2;
pub const NPUD_CMP_GT: npud_comparison = 3;
pub const NPUD_CMP_GE: npud_comparison = 4;
pub const NPUD_CMP_LT: npud_comparison = 5;
pub const NPUD_CMP_LE: npud_comparison = 6;

/// How many conditions a wait needs: `NPUD_ANY` or `NPUD_ALL`.
pub type npud_quorum = u32;
pub const NPUD_ANY: npud_quorum = 1;
/// Each condition was true at some moment of the wait, but not necessarily at the same moment.
pub const NPUD_ALL: npud_quorum = 2;

/// A comparison of a signal word, for `npud_wait_many`.
#[repr(C)]
pub struct npud_condition {
    pub buffer: *mut npud_buffer,
    pub offset: u64,
    pub comparison: npud_comparison,
    pub value: i32,
}

/// What `npud_wait_many` saw of one condition.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct npud_outcome {
    /// 1 if the condition was true, and otherwise 0.
    pub is_satisfied: u32,
    /// The value that satisfied it.
    pub value: i32,
}

fn decode_comparison(comparison: npud_comparison) -> Result<Comparison> {
    match comparison {
        NPUD_CMP_EQ => Ok(Comparison::Eq),
        NPUD_CMP_NE => Ok(Comparison::Ne),
        NPUD_CMP_GT => Ok(Comparison::Gt),
        NPUD_CMP_GE => Ok(Comparison::Ge),
        NPUD_CMP_LT => Ok(Comparison::Lt),
        NPUD_CMP_LE => Ok(Comparison::Le),
        _ => Err(Error::invalid(format!("`comparison` is {comparison}, and none of NPUD_CMP_*"))),
    }
}

/// Changes the `int32_t` at `offset`, which is a multiple of 4. Whoever sees the change also sees
/// the writes that had returned before this call.
///
/// `request_id` may be NULL. The daemon applies only one of a client's signals with the same id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_signal(
    buffer: *mut npud_buffer,
    offset: u64,
    op: npud_signal_op,
    value: i32,
    request_id: *const c_char,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let request_id = unsafe { optional_text(request_id, "request_id") }?.unwrap_or_default();
        call(buffer, async move |buffer| {
            let signal = match op {
                NPUD_SIGNAL_SET => Signal::set(buffer.buffer.at(offset), value),
                NPUD_SIGNAL_ADD => Signal::add(buffer.buffer.at(offset), value),
                _ => {
                    let message =
                        format!("`op` is {op}, and not NPUD_SIGNAL_SET or NPUD_SIGNAL_ADD");
                    return Err(Error::invalid(message));
                }
            };
            Ok(buffer.session.signal(signal.request_id(&request_id)).await?)
        })
    })
}

/// Reads a signal word.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_fetch(
    buffer: *mut npud_buffer,
    offset: u64,
    value: *mut i32,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::new(value, "value") }?;
        output.write(call(buffer, async move |buffer| {
            Ok(buffer.session.fetch(buffer.buffer.at(offset)).await?)
        })?);
        Ok(())
    })
}

/// Waits until a signal word satisfies the comparison, or fails with `NPUD_DEADLINE_EXCEEDED`. A
/// timeout of 0 tests once. On success, `seen` gets the word's value. It may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_wait(
    buffer: *mut npud_buffer,
    offset: u64,
    comparison: npud_comparison,
    value: i32,
    timeout_ms: i64,
    seen: *mut i32,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::optional(seen, "seen") }?;
        let comparison = decode_comparison(comparison)?;
        let timeout = time::timeout(timeout_ms, "timeout_ms")?;
        output.write(call(buffer, async move |buffer| {
            let wait = Wait::until(buffer.buffer.at(offset), comparison, value);
            Ok(buffer.session.wait(timeout.into_iter().fold(wait, Wait::timeout)).await?)
        })?);
        Ok(())
    })
}

/// Waits for any or for all of several conditions, whose buffers come from one client. `outcomes`
/// is NULL, or has room for `count` items. It is written only on success.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_wait_many(
    conditions: *const npud_condition,
    count: usize,
    quorum: npud_quorum,
    timeout_ms: i64,
    outcomes: *mut npud_outcome,
) -> npud_status {
    report(|| {
        let outcome_count = if outcomes.is_null() { 0 } else { count };
        check_array(outcomes, outcome_count, "outcomes")?;
        let quorum = match quorum {
            NPUD_ANY => Quorum::Any,
            NPUD_ALL => Quorum::All,
            _ => {
                Err(Error::invalid(format!("`quorum` is {quorum}, and not NPUD_ANY or NPUD_ALL")))?
            }
        };
        let timeout = time::timeout(timeout_ms, "timeout_ms")?;
        let decode = |it: &npud_condition| {
            Ok((handles::get(it.buffer)?, it.offset, decode_comparison(it.comparison)?, it.value))
        };
        // SAFETY: the header's rules for pointers.
        let conditions = unsafe { array(conditions, count, "conditions") }?;
        let words = conditions.iter().map(decode).collect::<Result<Vec<_>>>()?;
        let Some((first, ..)) = words.first() else {
            return Err(Error::invalid("`count` is 0, but a wait needs a condition"));
        };
        if words.iter().any(|(buffer, ..)| !buffer.session.is(&first.session)) {
            return Err(Error::invalid("the conditions' buffers come from different clients"));
        }

        let closing = select_all(words.iter().map(|(buffer, ..)| Box::pin(buffer.closing())));
        let satisfied = run_until(async { closing.await.0 }, async move {
            let mut waits = Vec::new();
            for (buffer, offset, comparison, value) in &words {
                let wait = Wait::until(buffer.buffer.at(*offset), *comparison, *value);
                waits.push(timeout.into_iter().fold(wait, Wait::timeout));
            }
            Ok(words[0].0.session.wait_many(quorum, &waits).await?)
        })?;

        let mut all = vec![npud_outcome { is_satisfied: 0, value: 0 }; count];
        for it in satisfied {
            all[it.index as usize] = npud_outcome { is_satisfied: 1, value: it.value };
        }
        if outcome_count > 0 {
            // SAFETY: the header demands room for `count` items, and the pointer is aligned.
            unsafe { outcomes.copy_from_nonoverlapping(all.as_ptr(), count) };
        }
        Ok(())
    })
}
