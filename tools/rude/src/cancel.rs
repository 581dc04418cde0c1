//! A client that cancels calls, or lets them time out, hundreds at a time. It keeps one connection
//! and one lease, and both must survive.

use anyhow::{Context, Result, bail};
use tonic::Code;

use crate::connection::{Call, code_of, encode};
use crate::lease::{ALLOCATE, FILL, Lease, READ, WAIT, at};
use crate::script::Script;

const BURST: usize = 300;
const FILL_BYTES: usize = 1 << 20;

pub async fn run(script: &Script) -> Result<()> {
    let (lease, size_bytes) = (Lease::open(&script.target).await?, script.size(FILL_BYTES));
    let dst = at(lease.allocate(size_bytes).await?, 0);
    let requests = [
        (WAIT, lease.endless_wait(0)),
        (READ, encode(&lease.small_read())),
        (FILL, encode(&npud_proto::v1::FillRequest { dst, size_bytes, value: 1, stream: 0 })),
        (ALLOCATE, encode(&lease.allocation(64))),
    ];
    let count = script.count(BURST);
    let burst = || -> Result<Vec<Call>> {
        let requests = requests.iter().cycle().take(count);
        requests.map(|(method, request)| lease.send(method, request)).collect()
    };
    let cancel = async |what, calls: Vec<Call>| {
        calls.into_iter().for_each(Call::cancel);
        lease.check_survival().await.context(what).map(|()| script.note(what, count))
    };
    let round = async || {
        // Each cancellation is sent together with its call.
        cancel("calls cancelled at once", burst()?).await?;
        let calls = burst()?;
        lease.round_trip().await?;
        cancel("calls cancelled later", calls).await?;
        time_out(script, &lease, count).await
    };
    script.repeat(round).await
}

async fn time_out(script: &Script, lease: &Lease, count: usize) -> Result<()> {
    let start = |_| Ok(lease.start_with_timeout(WAIT, "5m")?.finish(lease.endless_wait(0)));
    for call in (0..count).map(start).collect::<Result<Vec<_>>>()? {
        let Err(error) = call.reply::<()>().await else { bail!("an endless wait succeeded") };
        match code_of(&error) {
            Some(Code::Cancelled | Code::DeadlineExceeded) => script.note("calls timed out", 1),
            Some(Code::ResourceExhausted) => script.note("calls refused", 1),
            _ => return Err(error),
        }
    }
    lease.check_survival().await
}
