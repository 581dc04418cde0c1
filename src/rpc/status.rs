//! Errors as gRPC statuses, with a `google.rpc.ErrorInfo`.

use std::collections::HashMap;

use npud_proto::v1 as pb;
use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};

use crate::error::Error;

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
