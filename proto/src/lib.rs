//! npud's gRPC API, generated from the files in `npud/v1`.

#[doc(hidden)]
pub mod framing;
mod functions;
mod reason;
mod words;

pub use functions::{FunctionKey, find_function};
pub use reason::Reason;
pub use tonic::Code;

/// The package `npud.v1`.
pub mod v1 {
    tonic::include_proto!("npud.v1");
}

/// The API's encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The metadata key by which a call names its lease, in decimal.
pub const LEASE_KEY: &str = "npud-lease";
/// The metadata key that names the run of the daemon that a call is meant for.
pub const RUN_KEY: &str = "npud-run";
/// The metadata key of a number that an `Attach` call chooses. `Detach` accepts it as the id.
pub const ATTEMPT_KEY: &str = "npud-attempt";
/// With this metadata key set to 1, an `Attach` call says that its caller applies `offset_bytes`.
pub const OFFSETS_KEY: &str = "npud-offsets";
/// With this metadata key set to 1, an `Attach` call accepts a set that `VerifySet` has marked.
pub const ACCEPT_CHANGED_KEY: &str = "npud-accept-changed";
/// The metadata keys of a reply's correlation id, and of a caller's own id for its call.
pub const CORRELATION_KEY: &str = "npud-correlation";
pub const EXTERNAL_ID_KEY: &str = "npud-external-id";
/// The `domain` of each error's `google.rpc.ErrorInfo`.
pub const ERROR_DOMAIN: &str = "npud";
/// Where the service listens, unless told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/npud/npud.sock";

/// The largest encoded size of one request.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// The largest size of the data in one `Write`, `Read` or upload chunk.
pub const MAX_INLINE_BYTES: usize = 2 << 20;

/// The limit on [`metadata_bytes`] for a resident set.
pub const MAX_METADATA_BYTES: usize = 1 << 20;

pub fn metadata_bytes(metadata: &std::collections::BTreeMap<String, String>) -> usize {
    metadata.iter().map(|(key, value)| key.len() + value.len() + 8).sum()
}

/// HTTP/2 settings for both ends. The connection has room for several streams' windows, so that
/// one stalled transfer cannot block the other calls.
pub mod http2 {
    pub const STREAM_WINDOW: u32 = 4 << 20;
    pub const WINDOWS_PER_CONNECTION: u32 = 16;
    pub const CONNECTION_WINDOW: u32 = WINDOWS_PER_CONNECTION * STREAM_WINDOW;
    pub const FRAME_BYTES: u32 = 1 << 20;
}

/// The element types of a [`v1::Tensor`], as safetensors spells them, and their bits.
pub const DTYPES: [(&str, u64); 22] = [
    ("BOOL", 8),
    ("U8", 8),
    ("I8", 8),
    ("U16", 16),
    ("I16", 16),
    ("U32", 32),
    ("I32", 32),
    ("U64", 64),
    ("I64", 64),
    ("F4", 4),
    ("F6_E2M3", 6),
    ("F6_E3M2", 6),
    ("F8_E4M3", 8),
    ("F8_E5M2", 8),
    ("F8_E8M0", 8),
    ("F8_E4M3FNUZ", 8),
    ("F8_E5M2FNUZ", 8),
    ("F16", 16),
    ("BF16", 16),
    ("F32", 32),
    ("F64", 64),
    ("C64", 64),
];

pub fn dtype_bits(dtype: &str) -> Option<u64> {
    DTYPES.iter().find(|(name, _)| *name == dtype).map(|(_, bits)| *bits)
}

impl v1::Address {
    pub fn new(buffer: u64, offset_bytes: u64) -> Self {
        Self { base: Some(v1::address::Base::Buffer(buffer)), offset_bytes }
    }

    pub fn in_heap(team: u64, pe: u32, offset_bytes: u64) -> Self {
        Self { base: Some(v1::address::Base::Heap(v1::Heap { team, pe })), offset_bytes }
    }
}

impl v1::Command {
    /// What this command counts against [`v1::Credits::bytes`].
    pub fn credit_bytes(&self) -> u64 {
        prost::Message::encoded_len(self) as u64 + self.returned_bytes()
    }

    /// The part of the credit that is for the command's result.
    pub fn returned_bytes(&self) -> u64 {
        match &self.kind {
            Some(v1::command::Kind::Read(read)) => read.size_bytes.min(MAX_INLINE_BYTES as u64),
            // A duration encodes to at most 20 bytes.
            Some(v1::command::Kind::Launch(launch)) if launch.timed => {
                20 * u64::from(launch.repeat.clamp(1, 1000))
            }
            _ => 0,
        }
    }
}

impl v1::Name {
    /// A name in one of the caller's own namespaces.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into(), ..Self::default() }
    }

    /// The same name in another user's namespaces.
    pub fn of_user(self, uid: u32) -> Self {
        Self { owner_uid: Some(uid), ..self }
    }
}

/// A name in the default namespace.
impl From<&str> for v1::Name {
    fn from(name: &str) -> Self {
        Self::new("", name)
    }
}

impl v1::Grant {
    pub fn new(who: v1::grantee::Who, access: v1::Access) -> Self {
        Self { grantee: Some(v1::Grantee { who: Some(who) }), access: access.into() }
    }

    pub fn attach_by_lease(lease: u64) -> Self {
        Self::new(v1::grantee::Who::Lease(lease), v1::Access::Attach)
    }

    pub fn attach_by_user(uid: u32) -> Self {
        Self::new(v1::grantee::Who::Uid(uid), v1::Access::Attach)
    }

    pub fn attach_by_group(gid: u32) -> Self {
        Self::new(v1::grantee::Who::Gid(gid), v1::Access::Attach)
    }
}

impl v1::Tensor {
    /// The tensor's `stride`, or row-major strides if `stride` is empty.
    pub fn strides(&self) -> Vec<u64> {
        if !self.stride.is_empty() {
            return self.stride.clone();
        }
        let mut strides = vec![1_u64; self.shape.len()];
        for axis in (1..strides.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(self.shape[axis].max(1));
        }
        strides
    }
}
