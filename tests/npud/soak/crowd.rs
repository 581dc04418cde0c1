//! The client processes, seen from outside: starts, stops, kills and replaces them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use npud_client::{Buffer, Client, Grant, Grantee};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use super::SEATS;
use super::activities::BOARD_BYTES;
use super::client::{REPORT, Transport};
use crate::support::*;

/// A client that has not been stopped, and says nothing for this long, hangs.
const LONGEST_SILENCE: Duration = Duration::from_secs(90);

pub struct Crowd<'a> {
    server: &'a TlsServer,
    admin: &'a Client,
    /// All clients put to it, and read each other's puts.
    board: Buffer,
    members: Vec<Member>,
    started: u64,
    is_leaving: bool,
    /// The sums of what the clients report.
    counts: BTreeMap<String, u64>,
}

struct Member {
    /// Absent from its end until it is replaced.
    process: Option<(Child, Lines<BufReader<ChildStdout>>)>,
    lease: Option<u64>,
    stopped_until: Option<Instant>,
    was_stopped: bool,
    was_dismissed: bool,
    has_finished: bool,
    last_heard: Instant,
}

impl Member {
    fn signal(&self, signal: Signal) {
        // It has not been waited for, so the id is still its own.
        let pid = self.process.as_ref().unwrap().0.id().unwrap();
        kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
    }

    async fn tell(&mut self, line: &str) {
        let input = self.process.as_mut().unwrap().0.stdin.as_mut().unwrap();
        // If it has ended, its status tells why.
        let _ = input.write_all(format!("{line}\n").as_bytes()).await;
    }
}

impl<'a> Crowd<'a> {
    pub async fn gather(server: &'a TlsServer, admin: &'a Client) -> Self {
        let board = admin.physical_device(0).allocate_shareable(BOARD_BYTES).await.unwrap();
        let (members, counts) = (Vec::new(), BTreeMap::new());
        let mut crowd =
            Self { server, admin, board, members, started: 0, is_leaving: false, counts };
        for transport in (0..SEATS).map(Transport::of) {
            if let Transport::Tls(name) = transport {
                server.authority.issue(&name, &name, 2100);
            }
        }
        crowd.members = (0..SEATS).map(|seat| crowd.start(seat)).collect();
        while crowd.members.iter().any(|member| member.lease.is_none()) {
            tokio::time::sleep(millis(20)).await;
            crowd.tend().await;
        }
        crowd
    }

    fn start(&mut self, seat: u32) -> Member {
        let TlsServer { daemon, authority } = self.server;
        self.started += 1;
        let mut process = this_test_binary(daemon, &[], "soak::client::take_a_seat")
            .env("SEAT", seat.to_string())
            .env("SEED", ((first_seed() << 32) + self.started).to_string())
            .env("BOARD", self.board.handle().to_string())
            .env("PLAIN_TCP", daemon.tcp_address().to_string())
            .env("TLS", daemon.address("listen").to_string())
            .env("CERTIFICATES", authority.path(""))
            .spawn()
            .unwrap();
        let reports = BufReader::new(process.stdout.take().unwrap()).lines();
        Member {
            process: Some((process, reports)),
            lease: None,
            stopped_until: None,
            was_stopped: false,
            was_dismissed: false,
            has_finished: false,
            last_heard: Instant::now(),
        }
    }

    /// Returns whether there was a process to kill.
    pub async fn kill(&mut self, seat: u32) -> bool {
        self.listen(seat).await;
        let member = &mut self.members[seat as usize];
        let Some((mut process, _)) = member.process.take() else { return false };
        if process.try_wait().unwrap().is_some() {
            self.note_exit(seat, process).await;
            return false;
        }
        process.kill().await.unwrap();
        member.last_heard = Instant::now();
        true
    }

    /// Returns whether there was a running process to stop.
    pub fn stop(&mut self, seat: u32, time: Duration) -> bool {
        let member = &mut self.members[seat as usize];
        let is_running = member.process.is_some() && member.stopped_until.is_none();
        if is_running {
            member.signal(Signal::STOP);
            (member.stopped_until, member.was_stopped) = (Some(Instant::now() + time), true);
        }
        is_running
    }

    pub async fn tend(&mut self) {
        for seat in 0..SEATS {
            self.listen(seat).await;
            let (member, now) = (&mut self.members[seat as usize], Instant::now());
            if member.has_finished {
                continue;
            }
            assert!(
                now < member.last_heard + LONGEST_SILENCE,
                "seat {seat} hangs, or its lease stays"
            );
            if member.process.is_none() {
                self.replace(seat).await;
            } else if member.stopped_until.take_if(|end| self.is_leaving || *end <= now).is_some() {
                member.signal(Signal::CONT);
            } else if self.is_leaving && member.lease.is_some() && !member.was_dismissed {
                member.was_dismissed = true;
                member.tell("finish").await;
            }
        }
    }

    /// Takes in what a client has reported.
    async fn listen(&mut self, seat: u32) {
        loop {
            let member = &mut self.members[seat as usize];
            let Some((_, reports)) = &mut member.process else { return };
            let Some(line) = reports.next_line().now_or_never() else { return };
            let Some(line) = line.unwrap() else {
                let process = member.process.take().unwrap().0;
                return self.note_exit(seat, process).await;
            };
            let Some((_, report)) = line.split_once(REPORT) else { continue };
            member.last_heard = Instant::now();
            match report.rsplit_once(' ').map(|(what, count)| (what, count.parse().unwrap())) {
                Some(("lease", lease)) => {
                    member.lease = Some(lease);
                    self.board.grant(Grant::attach_by_lease(lease)).await.unwrap();
                    member.tell("begin").await;
                }
                Some((what, count)) => {
                    member.has_finished |= what == "finished";
                    *self.counts.entry(what.to_owned()).or_default() += count;
                }
                None => panic!("seat {seat} reported {report:?}"),
            }
        }
    }

    async fn note_exit(&mut self, seat: u32, mut process: Child) {
        let (status, member) = (process.wait().await.unwrap(), &self.members[seat as usize]);
        assert!(status.success(), "seat {seat} ended with {status}");
        let may_lose_its_lease = member.was_stopped && !Transport::of(seat).is_local();
        assert!(member.has_finished || may_lose_its_lease, "seat {seat} lost its lease");
    }

    /// Only once the old lease has ended, so that its puts cannot land among the new one's.
    async fn replace(&mut self, seat: u32) {
        if let Some(lease) = self.members[seat as usize].lease {
            if self.admin.holders().await.unwrap().iter().any(|holder| holder.lease == lease) {
                return;
            }
            self.board.revoke(Grantee::Lease(lease)).await.unwrap();
        }
        self.members[seat as usize] = self.start(seat);
    }

    /// Has each client do a last round, which nothing disturbs. Gives the sums of their reports.
    pub async fn dismiss(mut self) -> BTreeMap<String, u64> {
        self.is_leaving = true;
        while self.members.iter().any(|member| !member.has_finished || member.process.is_some()) {
            self.tend().await;
            tokio::time::sleep(millis(20)).await;
        }
        self.board.free().await.unwrap();
        self.counts
    }
}
