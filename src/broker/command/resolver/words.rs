//! Signal words: their updates, and the conditions on them.

use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1 as pb;

use super::place::{Scope, place};
use crate::broker::fields::{duration, required};
use crate::device::{Command, Condition, Place, Quorum, Update, UpdateOp};
use crate::error::{Because, Error, Reason, Result};
use crate::limits;

pub const WORD_BYTES: u64 = 4;

fn word(call: Scope<'_>, address: Option<pb::Address>) -> Result<Place> {
    let word @ Place { offset, .. } = place(call, address, WORD_BYTES, "word")?;
    if !offset.is_multiple_of(WORD_BYTES) {
        let message = format!("a signal word must be 4-byte aligned, and offset {offset} is not");
        return Err(Reason::MisalignedWord.because(message).with("offset", offset));
    }
    if !word.buffer.position().is_multiple_of(WORD_BYTES) {
        let message = "a signal word must be 4-byte aligned, and this publication's start is not";
        return Err(Reason::MisalignedWord.because(message).with("offset", offset));
    }
    Ok(word)
}

/// Only the daemon that owns a word can apply its ADDs one at a time, or poll it cheaply.
fn local_word(call: Scope<'_>, address: Option<pb::Address>, act: &str) -> Result<Place> {
    Some(word(call, address)?).filter(|word| !word.is_remote()).ok_or_else(|| {
        let message =
            format!("the word is on another server; send {act} to the daemon that owns its buffer");
        Reason::RemoteWord.because(message)
    })
}

pub fn update(call: Scope<'_>, update: Option<pb::SignalUpdate>) -> Result<Update> {
    let update = required(update, "update")?;
    let (op, word) = match update.op() {
        pb::SignalOp::Set => (UpdateOp::Set, word(call, update.word)?),
        pb::SignalOp::Add => (UpdateOp::Add, local_word(call, update.word, "an ADD")?),
        _ => return Err(Error::not_one_of("op", update.op, "SIGNAL_OP_SET or SIGNAL_OP_ADD")),
    };
    Ok(Update { word, op, value: update.value })
}

fn condition(
    call: Scope<'_>,
    stated: pb::Condition,
    timeout: Option<Duration>,
) -> Result<Arc<Condition>> {
    let comparison = match stated.comparison() {
        pb::Comparison::Eq => i32::eq,
        pb::Comparison::Ne => i32::ne,
        pb::Comparison::Gt => i32::gt,
        pb::Comparison::Ge => i32::ge,
        pb::Comparison::Lt => i32::lt,
        pb::Comparison::Le => i32::le,
        pb::Comparison::Unspecified => {
            let allowed = "one of COMPARISON_EQ, NE, GT, GE, LT and LE";
            return Err(Error::not_one_of("comparison", stated.comparison, allowed));
        }
    };
    let word = local_word(call, stated.word, "a wait")?;
    let charge = call.peer.charge_wait(timeout)?;
    Ok(Arc::new(Condition { word, comparison, value: stated.value, timeout, charge }))
}

pub fn wait(call: Scope<'_>, request: pb::WaitRequest) -> Result<Command> {
    let pb::WaitRequest { word, comparison, value, timeout, .. } = request;
    let timeout = duration(timeout, "timeout")?;
    let conditions = vec![condition(call, pb::Condition { word, comparison, value }, timeout)?];
    Ok(Command::Wait { conditions, quorum: Quorum::Only })
}

pub fn wait_many(call: Scope<'_>, request: pb::WaitManyRequest) -> Result<Command> {
    let quorum = match request.quorum() {
        pb::Quorum::Any => Quorum::Any,
        pb::Quorum::All => Quorum::All,
        _ => return Err(Error::not_one_of("quorum", request.quorum, "QUORUM_ANY or QUORUM_ALL")),
    };
    wait_on_list(call, request.conditions, quorum, duration(request.timeout, "timeout")?)
}

pub fn wait_on_list(
    call: Scope<'_>,
    list: Vec<pb::Condition>,
    quorum: Quorum,
    timeout: Option<Duration>,
) -> Result<Command> {
    if limits::CONDITIONS.check(list.len())? == 0 {
        return Err(Error::missing("conditions"));
    }
    let resolve = |(index, stated)| {
        condition(call, stated, timeout)
            .map_err(|error| error.during(format_args!("condition {index}")))
    };
    let conditions = list.into_iter().enumerate().map(resolve).collect::<Result<_>>()?;
    Ok(Command::Wait { conditions, quorum })
}

/// A fetch is a wait that any value satisfies.
pub fn fetch(call: Scope<'_>, address: Option<pb::Address>) -> Result<Command> {
    let word = local_word(call, address, "a fetch")?;
    let any_value =
        Condition { word, comparison: |_, _| true, value: 0, timeout: None, charge: None };
    Ok(Command::Wait { conditions: vec![Arc::new(any_value)], quorum: Quorum::Only })
}
