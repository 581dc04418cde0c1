//! The gRPC messages of an `Upload`, which HTTP/2 may cut into frames anywhere.

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use hyper::body::Frame;
use npud_proto::framing::{self, Messages};
use npud_proto::v1 as pb;
use prost::Message;

/// Returns each message, followed by `None` if the remaining bytes are not a message.
fn reference_parse(mut bytes: &[u8]) -> Vec<Option<pb::UploadRequest>> {
    let mut messages = Vec::new();
    while !bytes.is_empty() && messages.last() != Some(&None) {
        let mut next = || {
            let &[0, a, b, c, d] = bytes.split_off(..5)? else { return None };
            Message::decode(bytes.split_off(..u32::from_be_bytes([a, b, c, d]) as usize)?).ok()
        };
        messages.push(next());
    }
    messages
}

/// The first four bytes are the frame sizes, which are used in rotation.
pub fn check(input: &[u8]) -> bool {
    let Some((sizes, bytes)) = input.split_first_chunk::<4>() else { return false };
    let (mut rest, mut frames) = (Bytes::copy_from_slice(bytes), Vec::new());
    for &size in sizes.iter().cycle().take(bytes.len()) {
        frames.push(Frame::data(rest.split_to(rest.len().min(size.into()))));
    }
    frames.push(Frame::data(rest));
    let messages = Messages::of_request(framing::body(stream::iter(frames)));
    let messages: Vec<_> = messages.map(Result::ok).collect().now_or_never().unwrap();
    assert_eq!(messages, reference_parse(bytes));
    !messages.contains(&None)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let dst = Some(pb::Address::new(7, 8));
    let request = pb::UploadRequest { dst, size_bytes: 9, data: Bytes::from_static(b"some data") };
    let message = framing::message(&request).into_data().unwrap();
    vec![
        [&[1, 0, 7, 3], &message[..], &[0; 5], &message[..]].concat(),
        [&[200; 4], &message[..], &[0, 0, 0x40, 0, 1]].concat(),
    ]
}
