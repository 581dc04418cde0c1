//! Signal words: their updates, and the conditions on them.

use std::time::Duration;

use npud_proto::v1 as pb;

use crate::broker::Call;
use crate::broker::fields::{duration, required};
use crate::device::{BufferKind, Command, Comparison, Place, Quorum, Update, UpdateOp, Wait};
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::quota::{Charge, Payer, Resource};

pub const WORD_BYTES: u64 = 4;

impl Call {
    fn word(&self, address: Option<pb::Address>) -> Result<Place> {
        let word = self.place(address, WORD_BYTES, "word")?;
        if !word.offset.is_multiple_of(WORD_BYTES) {
            let message =
                format!("a signal word must be 4-byte aligned, and offset {} is not", word.offset);
            return Err(Code::InvalidArgument
                .because("MISALIGNED_WORD", message)
                .with("offset", word.offset));
        }
        Ok(word)
    }

    pub(super) fn update(&self, update: Option<pb::SignalUpdate>) -> Result<Update> {
        let pb::SignalUpdate { word, op, value } = required(update, "update")?;
        let op = match pb::SignalOp::try_from(op) {
            Ok(pb::SignalOp::Set) => UpdateOp::Set,
            Ok(pb::SignalOp::Add) => UpdateOp::Add,
            _ => {
                return Err(Error::invalid(
                    "op",
                    format_args!("is {op}, not SIGNAL_OP_SET or SIGNAL_OP_ADD"),
                ));
            }
        };
        let word = self.word(word)?;
        if op == UpdateOp::Add {
            check_local(&word, "an ADD")?;
        }
        Ok(Update { word, op, value, once: None })
    }

    pub(super) fn wait(&self, condition: pb::Condition, timeout: Option<Duration>) -> Result<Wait> {
        let pb::Condition { word, comparison, value } = condition;
        let comparison: Comparison = match pb::Comparison::try_from(comparison) {
            Ok(pb::Comparison::Eq) => i32::eq,
            Ok(pb::Comparison::Ne) => i32::ne,
            Ok(pb::Comparison::Gt) => i32::gt,
            Ok(pb::Comparison::Ge) => i32::ge,
            Ok(pb::Comparison::Lt) => i32::lt,
            Ok(pb::Comparison::Le) => i32::le,
            _ => {
                let problem = format_args!(
                    "is {comparison}, not one of COMPARISON_EQ, NE, GT, GE, LT and LE"
                );
                return Err(Error::invalid("comparison", problem));
            }
        };
        let word = self.word(word)?;
        check_local(&word, "a wait")?;
        Ok(Wait { word, comparison, value, timeout, charge: self.charge_wait(timeout)? })
    }

    /// One that cannot block is free.
    pub(in crate::broker) fn charge_wait(
        &self,
        timeout: Option<Duration>,
    ) -> Result<Option<Charge>> {
        (timeout != Some(Duration::ZERO)).then(|| self.peer.charge(Resource::Waits, 1)).transpose()
    }

    pub(super) fn wait_many(&self, request: pb::WaitManyRequest) -> Result<Command> {
        let quorum = match pb::Quorum::try_from(request.quorum) {
            Ok(pb::Quorum::Any) => Quorum::Any,
            Ok(pb::Quorum::All) => Quorum::All,
            _ => {
                return Err(Error::invalid(
                    "quorum",
                    format_args!("is {}, not QUORUM_ANY or QUORUM_ALL", request.quorum),
                ));
            }
        };
        self.waits(request.conditions, quorum, duration(request.timeout, "timeout")?)
    }

    pub(super) fn waits(
        &self,
        conditions: Vec<pb::Condition>,
        quorum: Quorum,
        timeout: Option<Duration>,
    ) -> Result<Command> {
        if limits::CONDITIONS.check(conditions.len())? == 0 {
            return Err(Error::missing("conditions"));
        }
        let resolve = |(index, condition)| {
            self.wait(condition, timeout)
                .map_err(|error| error.during(format_args!("condition {index}")))
        };
        Ok(Command::Wait {
            waits: conditions.into_iter().enumerate().map(resolve).collect::<Result<_>>()?,
            quorum,
        })
    }

    /// A wait that any value satisfies.
    pub(super) fn fetch(&self, word: Option<pb::Address>) -> Result<Command> {
        let word = self.word(word)?;
        check_local(&word, "a fetch")?;
        let wait = Wait { word, comparison: |_, _| true, value: 0, timeout: None, charge: None };
        Ok(Command::Wait { waits: vec![wait], quorum: Quorum::Only })
    }
}

/// Only a word's own daemon can apply its ADDs one at a time, or poll it cheaply.
fn check_local(word: &Place, act: &str) -> Result<()> {
    if word.buffer.kind != BufferKind::Remote {
        return Ok(());
    }
    let message =
        format!("the word is on another server; send {act} to the daemon that owns its buffer");
    Err(Code::FailedPrecondition.because("REMOTE_WORD", message))
}
