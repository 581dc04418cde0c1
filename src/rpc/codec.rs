//! Turns the bytes of a request into what its handler takes, and the handler's answer into bytes.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use npud_proto::framing::DOWNLOAD_DATA;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tokio::sync::mpsc;
use tonic::Status;

use super::http2::{Body, Data, Messages, prefix};
use crate::bounds::wire::{Split, malformed};
use crate::bounds::{Budget, Held, Priority};
use crate::error::{Error, Result};

/// The charge of its call covers a reply of up to this size, so that such a reply is never refused.
const SMALL_REPLY_BYTES: usize = 4 << 10;
/// Replies that are ready are joined up to this size, because HTTP/2 treats many tiny frames as an attack.
const JOINED_BYTES: usize = 32 << 10;

/// What a handler takes.
pub trait Input: Sized {
    const IS_STREAM: bool = false;

    /// `message` is the message of a unary request, and `rest` holds those of a stream.
    fn decode(message: Bytes, rest: Messages) -> Result<Self>;
}

impl<M: Message + Default> Input for M {
    fn decode(message: Bytes, _: Messages) -> Result<Self> {
        <M as Message>::decode(message).map_err(malformed)
    }
}

impl<M: Message + Default> Input for Split<M> {
    fn decode(message: Bytes, _: Messages) -> Result<Self> {
        Split::decode(message)
    }
}

impl Input for Messages {
    const IS_STREAM: bool = true;

    fn decode(_: Bytes, rest: Messages) -> Result<Self> {
        Ok(rest)
    }
}

/// Use this only for messages that have no list.
pub fn decoded<M: Message + Default>(messages: Messages) -> impl Stream<Item = Result<M>> {
    messages.map(|message| M::decode(message?).map_err(malformed))
}

pub fn encoded(messages: Messages) -> impl Stream<Item = Result<Bytes>> {
    messages.map_ok(|message| message.into_inner().1)
}

/// What a handler returns.
pub trait Output {
    const IS_STREAM: bool = false;

    fn encode(self, budget: &Arc<Budget>, priority: Option<Priority>) -> Result<Body>;
}

fn append(message: &impl Message, length: usize, output: &mut Vec<u8>) {
    output.reserve(prefix(length).len() + length);
    output.extend(prefix(length));
    message.encode_raw(output);
}

impl<M: Message> Output for M {
    fn encode(self, budget: &Arc<Budget>, priority: Option<Priority>) -> Result<Body> {
        let (length, mut output) = (self.encoded_len(), Vec::new());
        let held = (length > SMALL_REPLY_BYTES).then(|| match priority {
            None => Ok(budget.force(length)),
            Some(Priority::Small) => budget.charge(length, Priority::Ordinary),
            Some(priority) => budget.charge(length, priority),
        });
        let held = held.transpose()?;
        append(&self, length, &mut output);
        Ok(Body::One(Held::attach(held, output).chain(Bytes::new())))
    }
}

/// A `ReadResponse` or a `DownloadResponse`, whose data has a charge and is not copied.
pub struct Chunk(pub Bytes);

impl Chunk {
    fn into_data(self) -> Data {
        let mut header = prefix(0).to_vec();
        let start = header.len();
        encode_key(DOWNLOAD_DATA, WireType::LengthDelimited, &mut header);
        encode_varint(self.0.len() as u64, &mut header);
        let length = header.len() - start + self.0.len();
        header[..start].copy_from_slice(&prefix(length));
        Bytes::from(header).chain(self.0)
    }
}

impl Output for Chunk {
    fn encode(self, _: &Arc<Budget>, _: Option<Priority>) -> Result<Body> {
        Ok(Body::One(self.into_data()))
    }
}

pub struct Responses(BoxStream<'static, Result<Data>>);

impl Output for Responses {
    const IS_STREAM: bool = true;

    fn encode(self, _: &Arc<Budget>, _: Option<Priority>) -> Result<Body> {
        Ok(Body::Many(self.0.map_err(Status::from).boxed()))
    }
}

pub fn responses<M: Message + 'static>(receiver: mpsc::Receiver<Result<M>>) -> Responses {
    charged_responses(receiver, |message| message)
}

/// Each item is dropped when its message has been encoded. The encoding then has its own charge.
pub fn charged_responses<T: Send + 'static, M: Message + 'static>(
    mut receiver: mpsc::Receiver<Result<T>>,
    message: fn(&T) -> &M,
) -> Responses {
    let mut items = stream::poll_fn(move |context| receiver.poll_recv(context)).peekable();
    let joined = stream::poll_fn(move |context| {
        let (mut items, mut output) = (std::pin::Pin::new(&mut items), Vec::new());
        while output.len() < JOINED_BYTES {
            let is_first = output.is_empty();
            match items.as_mut().next_if(|item| is_first || item.is_ok()).poll_unpin(context) {
                std::task::Poll::Ready(Some(Ok(item))) => {
                    append(message(&item), message(&item).encoded_len(), &mut output);
                }
                end if is_first => return end.map(|end| end?.err().map(Err)),
                _ => break,
            }
        }
        Some(Ok(Bytes::from(output).chain(Bytes::new()))).into()
    });
    Responses(joined.boxed())
}

/// The chunks of a download of `size` bytes.
pub fn chunks(receiver: mpsc::Receiver<Result<Bytes>>, size: u64) -> Responses {
    let next = |(mut receiver, left): (mpsc::Receiver<Result<Bytes>>, u64)| async move {
        match receiver.recv().await.transpose()? {
            Some(data) => {
                let left = left.saturating_sub(data.len() as u64);
                Ok(Some((Chunk(data).into_data(), (receiver, left))))
            }
            None if left == 0 => Ok(None),
            None => Err(Error::internal("the download ended early")),
        }
    };
    Responses(stream::try_unfold((receiver, size), next).boxed())
}
