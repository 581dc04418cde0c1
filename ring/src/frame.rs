//! What a ring carries: the messages of `Submit`, a command at a time.

use bytes::{Buf, BytesMut};
use npud_proto::v1 as pb;
use prost::Message;

use crate::{Corrupt, calls};

/// Tags start at 1, so that zeroed memory is never a valid entry.
pub trait Frame: Sized {
    /// Appends the frame's body, and returns its tag.
    fn encode(&self, output: &mut BytesMut) -> u8;
    fn decode(tag: u8, body: impl Buf) -> Result<Self, Corrupt>;
}

/// What a client sends. `SubmitRequest` describes the first three.
#[allow(clippy::large_enum_variant)]
pub enum ClientMessage {
    Command(pb::Command),
    Acknowledge,
    Cancel,
    /// Has the same meaning as a half-close of `Submit`.
    Close,
}

impl Frame for ClientMessage {
    #[inline]
    fn encode(&self, output: &mut BytesMut) -> u8 {
        match self {
            Self::Command(command) => {
                command.encode_raw(output);
                1
            }
            Self::Acknowledge => 2,
            Self::Cancel => 3,
            Self::Close => 4,
        }
    }

    #[inline]
    fn decode(tag: u8, body: impl Buf) -> Result<Self, Corrupt> {
        match tag {
            1 => Ok(Self::Command(Message::decode(body)?)),
            2 => Ok(Self::Acknowledge),
            3 => Ok(Self::Cancel),
            4 => Ok(Self::Close),
            _ => Err(Corrupt::Tag(tag)),
        }
    }
}

macro_rules! single_messages {
    ($($type:ty),*) => {
        $(impl Frame for $type {
            fn encode(&self, output: &mut BytesMut) -> u8 {
                output.reserve(self.encoded_len());
                self.encode_raw(output);
                1
            }

            fn decode(tag: u8, body: impl Buf) -> Result<Self, Corrupt> {
                if tag == 1 { Ok(Message::decode(body)?) } else { Err(Corrupt::Tag(tag)) }
            }
        })*
    };
}

single_messages!(pb::SubmitResponse, calls::Request, calls::Reply);
