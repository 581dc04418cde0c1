//! Errors as gRPC statuses, with a `google.rpc.ErrorInfo`.

use std::collections::HashMap;

use npud_proto::v1 as pb;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::Response;
use tonic_types::{ErrorDetails, StatusExt};

use crate::error::{Because, Error, Reason};
use crate::limits;

/// A status travels in headers, of which clients accept 8 KiB. CANN's messages can be longer.
const TEXT_BYTES: usize = 900;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let pb::Error { code, reason, message, metadata } = (&error).into();
        let metadata: HashMap<_, _> =
            metadata.into_iter().map(|(key, value)| (key, shortened(value))).collect();
        let details = ErrorDetails::with_error_info(reason, npud_proto::ERROR_DOMAIN, metadata);
        Self::with_error_details(code.into(), shortened(message), details)
    }
}

fn shortened(mut text: String) -> String {
    if text.len() > TEXT_BYTES {
        text.truncate(text.floor_char_boundary(TEXT_BYTES));
        text.push_str("...");
    }
    text
}

/// Translates tonic's own errors about a message into npud's reasons.
fn undecodable(status: &Status) -> Option<Error> {
    match status.code() {
        tonic::Code::OutOfRange => {
            // tonic gives the length only in its text, as the first number.
            let length = status.message().split(' ').find_map(|word| word.parse::<u64>().ok());
            let limit = limits::MESSAGE_BYTES;
            Some(length.map_or_else(|| limit.reached(), |length| limit.passed_by(length)))
        }
        tonic::Code::Internal if status.message().contains("decode") => {
            Some(Reason::MalformedMessage.because(status.message()))
        }
        _ => None,
    }
}

/// Explains why a stream of requests failed.
pub fn broken_stream(status: Status) -> Error {
    undecodable(&status).unwrap_or_else(|| Reason::Cancelled.because(status.message()))
}

/// A unary request is decoded before any handler sees it, so its error is rewritten in the response.
pub fn explain_undecodable(response: Response<Body>) -> Response<Body> {
    let from_tonic =
        Status::from_header_map(response.headers()).filter(|status| status.details().is_empty());
    match from_tonic.as_ref().and_then(undecodable) {
        Some(error) => Status::from(error).into_http(),
        None => response,
    }
}
