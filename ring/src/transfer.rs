//! One large transfer on a remote connection of its own, with no HTTP/2.
//!
//! After the [handshake](crate::handshake), an upload is only its bytes. A download is chunks that
//! each follow their length, and then a length of 0. The daemon ends both with their outcome. A client
//! cancels by closing its direction. The daemon closes its own when the transfer holds nothing more.

use std::io::{self, IoSlice};

use bytes::Buf;
use npud_proto::v1 as pb;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::handshake::{Response, read_response, write_message};

pub type Outcome = Result<(), pb::Error>;

pub async fn write_chunk(output: &mut (impl AsyncWrite + Unpin), data: &[u8]) -> io::Result<()> {
    let length = u32::try_from(data.len()).map_err(io::Error::other)?.to_be_bytes();
    let written = output.write_vectored(&[IoSlice::new(&length), IoSlice::new(data)]).await?;
    let mut rest = Buf::chain(&length[..], data);
    rest.advance(written);
    output.write_all_buf(&mut rest).await
}

/// Fills `output` with a download's chunks, and returns the download's outcome.
pub async fn read_chunks(
    input: &mut (impl AsyncRead + Unpin),
    mut output: &mut [u8],
) -> io::Result<Outcome> {
    let wrong_size = || io::Error::other("the download has the wrong size");
    while let length @ 1.. = input.read_u32().await? {
        input.read_exact(output.split_off_mut(..length as usize).ok_or_else(wrong_size)?).await?;
    }
    match read_outcome(input).await? {
        Ok(()) if !output.is_empty() => Err(wrong_size()),
        outcome => Ok(outcome),
    }
}

pub async fn write_outcome(
    output: &mut (impl AsyncWrite + Unpin),
    outcome: Outcome,
) -> io::Result<()> {
    write_message(output, &Response { error: outcome.err(), ..Response::default() }).await
}

pub async fn read_outcome(input: &mut (impl AsyncRead + Unpin)) -> io::Result<Outcome> {
    Ok(read_response(input).await?.error.map_or(Ok(()), Err))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_download_is_whole_or_fails() {
        let mut sent = Vec::new();
        for chunk in [&[1, 2, 3][..], &[4], &[]] {
            write_chunk(&mut sent, chunk).await.unwrap();
        }
        write_outcome(&mut sent, Ok(())).await.unwrap();
        let mut output = [0; 4];
        read_chunks(&mut &sent[..], &mut output).await.unwrap().unwrap();
        assert_eq!(output, [1, 2, 3, 4]);
        for size in [3, 5] {
            read_chunks(&mut &sent[..], &mut vec![0; size]).await.unwrap_err();
        }
        for length in 0..sent.len() {
            read_chunks(&mut &sent[..length], &mut output).await.unwrap_err();
        }
    }
}
