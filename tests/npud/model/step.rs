//! What a sequence is made of. Objects go by index, so a seed gives the same steps in every run.

use npud_proto::v1::{Access, Comparison, SignalOp};

pub const CHIPS: u32 = 2;

/// How a client connects, which decides who it is. Clients with the same one are one user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Local,
    PlainTcp,
    Certificate(&'static str),
}

pub const CLIENTS: [User; 6] = [
    User::Local,
    User::Local,
    User::Local,
    User::PlainTcp,
    User::Certificate("alice"),
    User::Certificate("bob"),
];

/// A client's connection, and the lease that it names: not always its own, or a live one.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub client: usize,
    pub lease: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handle {
    /// By the order of allocation, freed ones included.
    Buffer(usize),
    /// One of the caller's own, of another kind.
    Function,
    NeverIssued,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(pub Handle, pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Device(Place),
    /// A pattern from the host, by its seed.
    Host(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub dst: Place,
    pub src: Source,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Update(pub Place, pub SignalOp, pub i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition(pub Place, pub Comparison, pub i32);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Write {
        dst: Place,
        size: u64,
        seed: u64,
    },
    Read {
        src: Place,
        size: u64,
    },
    Fill {
        dst: Place,
        size: u64,
        value: u8,
    },
    Copy(Vec<Transfer>),
    /// With transfers it is a `PutSignal`.
    Signal {
        transfers: Vec<Transfer>,
        update: Update,
        request_id: Option<u8>,
    },
    /// With a timeout of zero.
    Wait(Condition),
    Test(Vec<Condition>),
    Fetch(Place),
    /// The kernel `copy_bytes`.
    CopyKernel {
        chip: u32,
        dst: Place,
        src: Place,
        size: u64,
    },
    FaultingKernel {
        chip: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Calls,
    Submit,
    Ring,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grantee {
    Lease(usize),
    LocalUser,
}

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Release,
    HoldBreaks,
    ByAnAdmin,
}

#[derive(Clone, Debug)]
pub enum Step {
    Allocate {
        by: Caller,
        chip: u32,
        size: u64,
        shareable: bool,
    },
    Free(Caller, Handle),
    Grant(Caller, Handle, Grantee, Access),
    Revoke(Caller, Handle, Grantee),
    /// And detach again.
    Attach(Caller, Handle),
    /// The buffer's owner makes a set of it.
    Commit(usize),
    Evict(usize),
    /// A command with no stream.
    Call(Caller, Command),
    Upload {
        by: Caller,
        dst: Place,
        size: u64,
        seed: u64,
    },
    Download {
        by: Caller,
        src: Place,
        size: u64,
    },
    OnStream {
        client: usize,
        chip: u32,
        way: Way,
        commands: Vec<Command>,
    },
    /// All at the same time, to one word.
    AddTogether(Place, Vec<(Caller, i32)>),
    /// For the word to equal the value, with no timeout. It stays pending during later steps.
    BeginWait(Caller, Place, i32),
    /// The client then takes a new lease.
    EndLease(usize, Ending),
}
