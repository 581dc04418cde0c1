//! One of the soak's client processes. It panics at a wrong byte, a hang or an unexplained error.

use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use npud_client::{Client, Error, Result, Tls};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::RESET_CHIP;
use super::activities::{ACTIVITIES, Activity, Worker};
use crate::support::*;

/// Tells a report from the test runner's own output.
pub const REPORT: &str = "report: ";
/// Longer than any stop.
const LONGEST_ACTIVITY: Duration = Duration::from_secs(60);

#[derive(PartialEq)]
pub enum Transport {
    Ring,
    /// The Unix socket, with `Submit` in place of rings.
    Proxied,
    PlainTcp,
    /// With the certificate of this name.
    Tls(String),
}

impl Transport {
    /// Seats `2n` and `2n + 1` are one user, so that they can form a team.
    pub fn of(seat: u32) -> Self {
        match seat % 8 {
            0..3 => Self::Ring,
            3 => Self::Proxied,
            4 | 5 => Self::PlainTcp,
            _ => Self::Tls(format!("user{}", seat / 8)),
        }
    }

    pub fn is_local(&self) -> bool {
        matches!(self, Self::Ring | Self::Proxied)
    }

    async fn connect(&self) -> Result<Client> {
        npud_client::use_simulator(npud_sim::join);
        match self {
            Self::Ring => Client::connect().await,
            Self::Proxied => {
                let socket: PathBuf = setting("NPUD_SOCKET").unwrap();
                let path = socket.with_file_name(format!("proxy{}", std::process::id()));
                proxy(&path, socket);
                Client::connect_unix(path).await
            }
            Self::PlainTcp => Client::connect_plain_tcp(setting("PLAIN_TCP").unwrap()).await,
            Self::Tls(name) => {
                let folder: PathBuf = setting("CERTIFICATES").unwrap();
                let [cert, key] = ["pem", "key"].map(|kind| folder.join(format!("{name}.{kind}")));
                let tls = Tls::from_files(folder.join("ca.pem"), cert, key)?;
                Client::connect_tls(setting::<String>("TLS").unwrap(), &tls).await
            }
        }
    }
}

pub fn report(what: &str, count: u64) {
    println!("{REPORT}{what} {count}");
}

/// A remote client that was stopped for long enough.
fn has_lost_its_lease(error: &Error) -> bool {
    ["DISCONNECTED", "UNREACHABLE", "UNKNOWN_LEASE", "LEASE_ENDED"].contains(&error.reason())
}

/// Whether the soak's troubles explain `error`.
fn is_explained(error: &Error, worker: &Worker) -> bool {
    let is_injected = error.to_string().contains("injected");
    let follows_a_reset = ["DEVICE_RESET", "DEVICE_UNAVAILABLE"].contains(&error.reason())
        && worker.chips.contains(&RESET_CHIP);
    is_injected || follows_a_reset
}

async fn perform(worker: &mut Worker, activity: &Activity) -> Result<()> {
    worker.choose_chips();
    let work = tokio::time::timeout(LONGEST_ACTIVITY, (activity.work)(worker));
    let outcome = work.await.unwrap_or_else(|_| panic!("{} hangs", activity.name));
    report("bytes checked", worker.checked_bytes.take());
    match &outcome {
        Ok(()) => report(&format!("did {}", activity.name), 1),
        Err(error) => report(&format!("got {}", error.reason()), 1),
    }
    outcome
}

async fn work(seat: u32) -> Result<()> {
    let transport = Transport::of(seat);
    let client = transport.connect().await?;
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    report("lease", client.identity().lease);
    orders.next_line().await.unwrap();
    let (board, random) = (setting("BOARD").unwrap(), Rng::with_seed(setting("SEED").unwrap()));
    let mut worker = Worker::new(client, seat, board, random).await?;
    let activities = ACTIVITIES.iter().filter(|it| transport.is_local() || !it.is_local_only);
    let weighted: Vec<_> = activities.clone().flat_map(|it| vec![it; it.weight]).collect();

    // The pauses keep 32 clients within part of a core.
    while tokio::time::timeout(millis(worker.random.u64(..1500)), orders.next_line()).await.is_err()
    {
        let activity = *worker.random.choice(&weighted).unwrap();
        match perform(&mut worker, activity).await {
            Err(error) if has_lost_its_lease(&error) => return Err(error),
            Err(error) if !activity.risks.contains(&error.reason()) => {
                assert!(is_explained(&error, &worker), "seat {seat}, {}: {error:?}", activity.name)
            }
            _ => {}
        }
    }
    // The troubles have ended, so what needs no other client must now succeed.
    for activity in activities.filter(|it| it.is_in_last_round) {
        perform(&mut worker, activity).await?;
    }
    worker.leave().await
}

#[tokio::test]
#[ignore = "the soak runs this, as each of its clients"]
async fn take_a_seat() {
    let Some(seat) = setting("SEAT") else { return };
    // It exits by itself, since the runtime would wait for its read of the input.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::exit(1);
    }));
    match work(seat).await {
        Ok(()) => report("finished", 1),
        Err(error) if has_lost_its_lease(&error) => report("lost its lease", 1),
        Err(error) => panic!("seat {seat}: {error:?}"),
    }
    std::process::exit(0);
}
