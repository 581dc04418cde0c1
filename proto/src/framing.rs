//! gRPC's framing, for `Upload` and `Download`. tonic copies each message into a buffer of its own
//! at both ends. Here a chunk goes to HTTP/2 without a copy, and shares the bytes of its frame.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use http_body::{Body as _, Frame};
use http_body_util::StreamBody;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::body::Body;
use tonic::codegen::http::HeaderMap;
use tonic::{Code, Status};

use crate::MAX_MESSAGE_BYTES;

pub const UPLOAD_PATH: &str = "/npud.v1.MemoryService/Upload";
pub const DOWNLOAD_PATH: &str = "/npud.v1.MemoryService/Download";
/// The numbers of the `data` fields of `UploadRequest` and `DownloadResponse`.
pub const UPLOAD_DATA: u32 = 3;
pub const DOWNLOAD_DATA: u32 = 1;
/// The size of the chunks that npud splits a transfer into.
pub const CHUNK_BYTES: usize = 512 << 10;

/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;
/// The largest size of a field's key and length together.
const FIELD_HEADER_BYTES: usize = 6;
/// Copying a smaller chunk costs less than sending it in its own frame.
const MIN_SHARED_BYTES: usize = 16 << 10;

fn prefixed(body: &[u8], further_bytes: usize) -> BytesMut {
    let mut output = BytesMut::with_capacity(PREFIX_BYTES + body.len());
    output.put_u8(0);
    output.put_u32(u32::try_from(body.len() + further_bytes).unwrap_or(u32::MAX));
    output.put_slice(body);
    output
}

pub fn message(message: &impl Message) -> Frame<Bytes> {
    Frame::data(prefixed(&message.encode_to_vec(), 0).freeze())
}

/// A message that has only `data`, in the field with that number.
pub fn chunk(field: u32, data: Bytes) -> impl Stream<Item = Frame<Bytes>> {
    let mut header = Vec::new();
    encode_key(field, WireType::LengthDelimited, &mut header);
    encode_varint(data.len() as u64, &mut header);
    let mut first = prefixed(&header, data.len());
    let shared = if data.len() < MIN_SHARED_BYTES {
        first.put(data);
        None
    } else {
        Some(data)
    };
    stream::iter([first.freeze()].into_iter().chain(shared).map(Frame::data))
}

/// Joins the small pieces that are ready, because HTTP/2 treats many tiny frames as an attack.
pub fn joined(pieces: impl Stream<Item = Bytes>) -> impl Stream<Item = Bytes> {
    let mut pieces = Box::pin(pieces.peekable());
    stream::poll_fn(move |context| {
        let (mut small, is_small) = (BytesMut::new(), |it: &Bytes| it.len() < MIN_SHARED_BYTES);
        while small.len() < MIN_SHARED_BYTES
            && let Poll::Ready(Some(piece)) = pieces.as_mut().next_if(is_small).poll_unpin(context)
        {
            small.put(piece);
        }
        match small.is_empty() {
            true => pieces.poll_next_unpin(context),
            false => Poll::Ready(Some(small.freeze())),
        }
    })
}

/// The end of a response.
pub fn trailers(status: &Status) -> Frame<Bytes> {
    let mut trailers = HeaderMap::new();
    // This fails only on text that tonic itself encoded. The client then reports a missing status.
    let _ = status.add_header(&mut trailers);
    Frame::trailers(trailers)
}

pub fn body(frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> Body {
    Body::new(StreamBody::new(frames.map(Ok::<_, Status>)))
}

/// The messages of a request or a response. The stream ends after an error.
pub struct Messages<M> {
    /// Absent after the end.
    body: Option<Body>,
    needs_status: bool,
    /// What is left of the newest frame.
    arrived: Bytes,
    /// The start of the next prefix or message, from earlier frames.
    gathered: BytesMut,
    /// The length of the next message, once its prefix has arrived.
    length: Option<usize>,
    message: PhantomData<fn() -> M>,
}

impl<M: Message + Default> Messages<M> {
    pub fn of_request(body: Body) -> Self {
        Self {
            body: Some(body),
            needs_status: false,
            arrived: Bytes::new(),
            gathered: BytesMut::new(),
            length: None,
            message: PhantomData,
        }
    }

    pub fn of_response(body: Body) -> Self {
        Self { needs_status: true, ..Self::of_request(body) }
    }

    /// The next `length` bytes, if all of them have arrived.
    fn take(&mut self, length: usize) -> Option<impl Buf + use<M>> {
        let missing = length - self.gathered.len();
        let mut last = self.arrived.split_to(missing.min(self.arrived.len()));
        let is_whole = last.len() == missing;
        // A field that lies in two pieces would be copied once more when it is decoded.
        if !is_whole || self.gathered.len() > FIELD_HEADER_BYTES {
            if self.gathered.len() + last.len() > FIELD_HEADER_BYTES {
                self.gathered.reserve(missing);
            }
            self.gathered.put(std::mem::take(&mut last));
        }
        is_whole.then(|| std::mem::take(&mut self.gathered).freeze().chain(last))
    }

    fn decode(&mut self) -> Result<Option<M>, Status> {
        if self.length.is_none() {
            let Some(mut prefix) = self.take(PREFIX_BYTES) else { return Ok(None) };
            self.length = Some(match (prefix.get_u8(), prefix.get_u32() as usize) {
                (0, length @ ..=MAX_MESSAGE_BYTES) => length,
                (0, length) => {
                    return Err(Status::out_of_range(format!(
                        "a message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}"
                    )));
                }
                _ => {
                    return Err(Status::internal(
                        "could not decode a message marked as compressed",
                    ));
                }
            });
        }
        let Some(bytes) = self.length.and_then(|length| self.take(length)) else { return Ok(None) };
        self.length = None;
        M::decode(bytes).map(Some).map_err(|error| Status::internal(error.to_string()))
    }

    fn check_end(&self, trailers: Option<HeaderMap>) -> Result<(), Status> {
        match trailers.as_ref().filter(|_| self.needs_status).and_then(Status::from_header_map) {
            Some(status) if status.code() != Code::Ok => Err(status),
            None if self.needs_status => Err(Status::unknown("the response has no status")),
            _ if self.length.is_some() || !self.gathered.is_empty() => {
                Err(Status::internal("could not decode the last message: it is cut short"))
            }
            _ => Ok(()),
        }
    }

    fn poll_message(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<M>, Status>> {
        loop {
            if let Some(message) = self.decode()? {
                return Poll::Ready(Ok(Some(message)));
            }
            let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
            match ready!(Pin::new(body).poll_frame(context)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.arrived = data,
                end => {
                    let trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    return Poll::Ready(self.check_end(trailers).map(|()| None));
                }
            }
        }
    }
}

impl<M: Message + Default> Stream for Messages<M> {
    type Item = Result<M, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.poll_message(context)).transpose();
        if !matches!(next, Some(Ok(_))) {
            *self = Self { body: None, ..Self::of_request(Body::empty()) };
        }
        Poll::Ready(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{DownloadResponse, UploadRequest};

    fn all<T>(stream: impl Stream<Item = T>) -> Vec<T> {
        stream.collect().now_or_never().unwrap()
    }

    fn wire(frames: Vec<Frame<Bytes>>) -> Vec<u8> {
        frames.into_iter().flat_map(|frame| frame.into_data().unwrap()).collect()
    }

    fn in_frames(bytes: &[u8], size: usize) -> Body {
        let frames = bytes.chunks(size).map(|it| Frame::data(Bytes::copy_from_slice(it)));
        body(stream::iter(frames.collect::<Vec<_>>()))
    }

    #[test]
    fn a_chunk_is_what_prost_encodes_and_survives_every_split() {
        for size in [1, 2, 127, 128, MIN_SHARED_BYTES] {
            let data: Bytes = (0..=250).cycle().take(size).collect();
            let upload = UploadRequest { data: data.clone(), ..Default::default() };
            let download = DownloadResponse { data: data.clone() };
            assert_eq!(
                wire(all(chunk(DOWNLOAD_DATA, data.clone()))),
                wire(vec![message(&download)])
            );
            let sent = wire(all(chunk(UPLOAD_DATA, data)));
            assert_eq!(sent, wire(vec![message(&upload)]));

            let sent = [&sent[..], &[0; PREFIX_BYTES], &sent].concat();
            for frame_size in (1..20).chain([size, sent.len()]) {
                let seen = all(Messages::<UploadRequest>::of_request(in_frames(&sent, frame_size)));
                let seen: Vec<_> = seen.into_iter().map(Result::unwrap).collect();
                assert_eq!(seen, [upload.clone(), UploadRequest::default(), upload.clone()]);
            }
        }
    }

    #[test]
    fn a_large_chunk_is_never_copied() {
        let data = Bytes::from(vec![7; MAX_MESSAGE_BYTES / 2]);
        let frames =
            chunk(DOWNLOAD_DATA, data.clone()).chain(stream::iter([trailers(&Status::ok(""))]));
        let seen = all(Messages::<DownloadResponse>::of_response(body(frames)));
        let [Ok(seen)] = &seen[..] else { panic!("{} items", seen.len()) };
        assert_eq!(seen.data.as_ptr_range(), data.as_ptr_range());
    }

    #[test]
    fn small_pieces_are_joined_in_order_and_large_ones_pass() {
        let data: Bytes = (0..=250).cycle().take(3 * MIN_SHARED_BYTES).collect();
        let mut rest = data.clone();
        let sizes = [1, 2, MIN_SHARED_BYTES].into_iter().chain([4; MIN_SHARED_BYTES / 4 + 1]);
        let seen = all(joined(stream::iter(sizes.map(|size| rest.split_to(size)))));
        let sizes: Vec<_> = seen.iter().map(Bytes::len).collect();
        assert_eq!(sizes, [3, MIN_SHARED_BYTES, MIN_SHARED_BYTES, 4]);
        assert_eq!(seen.concat(), data[..sizes.iter().sum()]);
    }

    #[test]
    fn a_broken_stream_ends_with_one_error() {
        let codes = |messages: Messages<DownloadResponse>| -> Vec<_> {
            all(messages).into_iter().map(|it| it.unwrap_err().code()).collect()
        };
        for (bytes, code) in [
            (&[0, 0, 0][..], Code::Internal),
            (&[0, 0, 0, 0, 2, 10], Code::Internal),
            (&[0, 0, 0, 0, 2, 10, 9], Code::Internal),
            (&[0, 0, 0x40, 0, 1], Code::OutOfRange),
            (&[1, 0, 0, 0, 0], Code::Internal),
        ] {
            assert_eq!(codes(Messages::of_request(in_frames(bytes, 2))), [code], "{bytes:?}");
        }
        assert_eq!(codes(Messages::of_response(Body::empty())), [Code::Unknown]);
        let failed = body(stream::iter([trailers(&Status::aborted("why"))]));
        assert_eq!(codes(Messages::of_response(failed)), [Code::Aborted]);
    }
}
