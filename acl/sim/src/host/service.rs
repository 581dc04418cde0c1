//! What processes ask each other, and the thread that answers.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::thread;
use std::time::Duration;

use super::roster::{Member, Roster, socket_path};
use super::wire::Connection;
use crate::error::{Failure, Result, code, failure};
use crate::faults::Plan;
use crate::ipc::{Admission, Importer, Name, Ticket};
use crate::sim::Sim;
use crate::sys;

pub(crate) enum Request {
    /// The asker's pid in the answerer's namespace.
    Identify,
    Objects,
    Inject(String),
    Disarm,
    /// The last field is the importer's slot.
    Open(Name, Importer, usize),
}

impl Request {
    fn encode(&self) -> String {
        match self {
            Self::Identify => "identify".to_owned(),
            Self::Objects => "objects".to_owned(),
            Self::Inject(spec) => format!("inject {spec}"),
            Self::Disarm => "disarm".to_owned(),
            Self::Open(name, Importer { tgid, sdid, started }, slot) => {
                format!("open {} {tgid} {sdid} {started} {slot}", name.to_hex())
            }
        }
    }

    fn decode(text: &str) -> Option<Self> {
        let (verb, rest) = text.split_once(' ').unwrap_or((text, ""));
        Some(match (verb, &rest.split(' ').collect::<Vec<_>>()[..]) {
            ("identify", _) => Self::Identify,
            ("objects", _) => Self::Objects,
            ("inject", _) => Self::Inject(rest.to_owned()),
            ("disarm", _) => Self::Disarm,
            ("open", [name, tgid, sdid, started, slot]) => {
                let importer = Importer {
                    tgid: tgid.parse().ok()?,
                    sdid: sdid.parse().ok()?,
                    started: started.parse().ok()?,
                };
                Self::Open(Name::from_hex(name)?, importer, slot.parse().ok()?)
            }
            _ => return None,
        })
    }

    /// Sends the request. A reply is a return code, a space, and a text.
    pub(super) fn ask(&self, socket: &Path) -> io::Result<Result<(String, Option<OwnedFd>)>> {
        let connection = Connection::connect(socket)?;
        connection.send(&self.encode(), None)?;
        let (reply, fd) = connection.receive()?;
        let (code, text) = reply.split_once(' ').ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(match code.parse().map_err(io::Error::other)? {
            0 => Ok((text.to_owned(), fd)),
            code => Err(Failure::new(code, text)),
        })
    }
}

impl Sim {
    pub fn answer_other_processes(&'static self) -> io::Result<()> {
        for roster in self.host.rosters() {
            sys::spawn_helper("sim-host".to_owned(), move || {
                loop {
                    match Connection::accept(&roster.listener) {
                        // An asker that has gone away needs no answer.
                        Ok(connection) => drop(self.serve(roster, &connection)),
                        // Out of descriptors, most likely.
                        Err(_) => thread::sleep(Duration::from_millis(10)),
                    }
                }
            })?;
        }
        Ok(())
    }

    fn serve(&self, roster: &'static Roster, connection: &Connection) -> io::Result<()> {
        let request = Request::decode(&connection.receive()?.0);
        match self.answer(request.ok_or(io::ErrorKind::InvalidData)?, roster, connection) {
            Ok((text, None)) => connection.send(&format!("0 {text}"), None),
            Ok((text, Some(ticket))) => connection
                .send(&format!("0 {text}"), Some(ticket.arena.fd()))
                .inspect_err(|_| ticket.release()),
            Err(Failure { code, message }) => connection.send(&format!("{code} {message}"), None),
        }
    }

    fn answer(
        &self,
        request: Request,
        roster: &'static Roster,
        connection: &Connection,
    ) -> Result<(String, Option<Ticket>)> {
        match request {
            Request::Identify => {
                let pid = sys::peer_pid(connection.0.as_fd());
                let pid = pid.ok_or_else(|| failure!(RT_PARAM_INVALID, "not in this namespace"))?;
                Ok((pid.to_string(), None))
            }
            Request::Objects => {
                let counts = self.census(None).into_iter().chain(self.gauges());
                let items = counts.filter(|&(_, count)| count > 0);
                let text = items.map(|(kind, count)| format!("{kind}={count} "));
                Ok((text.collect(), None))
            }
            Request::Inject(spec) => {
                let plan = Plan::parse(&spec, self.machine.devices);
                self.arm(plan.map_err(|reason| Failure::new(code::RT_PARAM_INVALID, reason))?);
                self.faults.start_counting();
                Ok((String::new(), None))
            }
            Request::Disarm => {
                let calls = self.faults.disarm().into_iter();
                Ok((calls.map(|(function, count)| format!("{function}={count} ")).collect(), None))
            }
            Request::Open(name, importer, slot) => {
                let Admission { ticket, offset, len, page } =
                    self.admit(name, importer, roster.member(slot))?;
                let (size, number) = (ticket.arena.size(), ticket.number);
                Ok((format!("{size} {number} {offset} {len} {page}"), Some(ticket)))
            }
        }
    }

    pub fn ask_to_open(
        &self,
        exporter: Member,
        name: Name,
        importer: Importer,
    ) -> Result<Admission> {
        let broken = |error| failure!(RT_DRV_INTERNAL_ERROR, "cannot reach the exporter: {error}");
        let request = Request::Open(name, importer, exporter.roster.slot);
        let socket = socket_path(&exporter.roster.dir, exporter.slot);
        let (text, fd) = request.ask(&socket).map_err(broken)??;
        let numbers: Vec<usize> = text.split(' ').map_while(|n| n.parse().ok()).collect();
        let (&[size, number, offset, len, page], Some(fd)) = (&numbers[..], fd) else {
            return Err(broken(io::ErrorKind::InvalidData.into()));
        };
        let arena = self.imports.write().map_arena(fd.into(), size).map_err(broken)?;
        let ticket = Ticket { arena, number };
        Ok(Admission { ticket, offset, len, page })
    }
}
