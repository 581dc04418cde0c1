//! Turns a step's commands into requests, with the handles of this run.

use std::collections::HashMap;

use npud_proto::v1::{self as pb, argument::Value, command::Kind};

use super::step::*;
use crate::support::pattern;

/// By chip and name.
pub type Functions = HashMap<(u32, String), u64>;

pub struct Wire<'a> {
    pub buffers: &'a [u64],
    /// The caller's.
    pub functions: &'a Functions,
}

impl Wire<'_> {
    pub fn handle(&self, handle: Handle) -> u64 {
        match handle {
            Handle::Buffer(index) => self.buffers[index],
            Handle::Function => self.functions[&(0, "nop".to_owned())],
            Handle::NeverIssued => u64::MAX,
        }
    }

    pub fn address(&self, Place(handle, offset): Place) -> Option<pb::Address> {
        Some(pb::Address::new(self.handle(handle), offset))
    }

    fn transfers(&self, transfers: &[Transfer]) -> Vec<pb::Transfer> {
        let encode = |&Transfer { dst, src, size }: &Transfer| {
            let (src, data) = match src {
                Source::Device(src) => (self.address(src), Vec::new()),
                Source::Host(seed) => (None, pattern(seed, size)),
            };
            pb::Transfer { dst: self.address(dst), src, size_bytes: size, data: data.into() }
        };
        transfers.iter().map(encode).collect()
    }

    fn condition(&self, Condition(word, comparison, value): Condition) -> pb::Condition {
        pb::Condition { word: self.address(word), comparison: comparison.into(), value }
    }

    pub fn wait(&self, condition: Condition, timeout: Option<prost_types::Duration>) -> Kind {
        let pb::Condition { word, comparison, value } = self.condition(condition);
        Kind::Wait(pb::WaitRequest { word, comparison, value, timeout, stream: 0 })
    }

    fn launch(&self, chip: u32, name: &str, arguments: Vec<Value>) -> Kind {
        Kind::Launch(pb::LaunchRequest {
            function: self.functions[&(chip, name.to_owned())],
            block_dim: 1,
            arguments: arguments.into_iter().map(|it| pb::Argument { value: Some(it) }).collect(),
            ..Default::default()
        })
    }

    pub fn command(&self, command: &Command) -> Kind {
        let stream = 0;
        match *command {
            Command::Write { dst, size, seed } => {
                let data = pattern(seed, size).into();
                Kind::Write(pb::WriteRequest { dst: self.address(dst), data, stream })
            }
            Command::Read { src, size } => {
                Kind::Read(pb::ReadRequest { src: self.address(src), size_bytes: size, stream })
            }
            Command::Fill { dst, size, value } => {
                let (dst, value) = (self.address(dst), value.into());
                Kind::Fill(pb::FillRequest { dst, size_bytes: size, value, stream })
            }
            Command::Copy(ref transfers) => Kind::Copy(pb::CopyRequest {
                transfers: self.transfers(transfers),
                ..Default::default()
            }),
            Command::Signal { ref transfers, update: Update(word, op, value), request_id } => {
                let (word, op) = (self.address(word), op.into());
                let update = Some(pb::SignalUpdate { word, op, value });
                let request_id = request_id.map(|id| id.to_string()).unwrap_or_default();
                match self.transfers(transfers) {
                    none if none.is_empty() => {
                        Kind::Signal(pb::SignalRequest { update, request_id, ..Default::default() })
                    }
                    transfers => Kind::PutSignal(pb::PutSignalRequest {
                        transfers,
                        update,
                        request_id,
                        ..Default::default()
                    }),
                }
            }
            Command::Wait(condition) => self.wait(condition, Some(Default::default())),
            Command::Test(ref conditions) => {
                let conditions = conditions.iter().map(|&it| self.condition(it)).collect();
                Kind::Test(pb::TestRequest { conditions, stream })
            }
            Command::Fetch(word) => {
                Kind::Fetch(pb::FetchRequest { word: self.address(word), stream })
            }
            Command::CopyKernel { chip, dst, src, size } => {
                let [dst, src] = [dst, src].map(|it| Value::Address(self.address(it).unwrap()));
                self.launch(chip, "copy_bytes", vec![dst, src, Value::U64(size)])
            }
            Command::FaultingKernel { chip } => self.launch(chip, "fault", vec![Value::U64(0)]),
        }
    }
}
