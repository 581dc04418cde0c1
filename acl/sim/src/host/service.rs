//! The requests between processes, and the thread that answers them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use npud_shim::{Failure, Result, code, failure};

use super::registry::{Member, Registry, socket_path};
use super::wire::{Connection, REPLY_TIMEOUT};
use crate::faults::Plan;
use crate::ipc::{Approval, Importer, Name, Permit};
use crate::memory::Arena;
use crate::sim::Sim;
use crate::sys;

/// An exporter can go on without a stopped viewer's answer, so it waits less long for that.
const VIEWER_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) enum Request {
    /// Asks for the sender's pid in the receiver's namespace.
    Identify,
    Objects,
    Inject(String),
    Disarm,
    /// The last field is the importer's slot.
    Open(Name, Importer, usize),
    /// Asks for one of the physical handles under a name that the sender is opening.
    Handle(Name, usize),
    /// An exporter has revoked a mapping of which the receiver has a host view.
    EndLostViews,
    /// Asks for the memory behind a shareable handle.
    Share(u64),
}

impl Request {
    fn encode(&self) -> String {
        match self {
            Self::Identify => "identify".to_owned(),
            Self::Objects => "objects".to_owned(),
            Self::Inject(spec) => format!("inject {spec}"),
            Self::Disarm => "disarm".to_owned(),
            Self::EndLostViews => "views".to_owned(),
            Self::Handle(name, index) => format!("handle {} {index}", name.to_hex()),
            Self::Share(number) => format!("share {number}"),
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
            ("views", _) => Self::EndLostViews,
            ("handle", [name, index]) => Self::Handle(Name::from_hex(name)?, index.parse().ok()?),
            ("share", [number]) => Self::Share(number.parse().ok()?),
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
        let timeout =
            if matches!(self, Self::EndLostViews) { VIEWER_TIMEOUT } else { REPLY_TIMEOUT };
        let connection = Connection::connect(socket, timeout)?;
        connection.send(&self.encode(), None)?;
        let (reply, fd) = connection.receive()?;
        let (code, text) = reply.split_once(' ').ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(match code.parse().map_err(io::Error::other)? {
            0 => Ok((text.to_owned(), fd)),
            code => Err(Failure::new(code, text)),
        })
    }
}

impl Member {
    pub fn ask(self, request: &Request) -> Result<(String, Option<OwnedFd>)> {
        let broken = |error| failure!(RT_DRV_INTERNAL_ERROR, "cannot reach the exporter: {error}");
        request.ask(&socket_path(&self.registry.dir, self.slot)).map_err(broken)?
    }
}

/// A released client's simulator accepts exactly five numbers, so a count of 0 handles is left out.
fn approval_text(numbers: [usize; 5], handles: usize) -> String {
    let all = numbers.into_iter().chain((handles > 0).then_some(handles));
    all.map(|number| number.to_string()).collect::<Vec<_>>().join(" ")
}

/// The memory that goes with a reply.
enum Attachment {
    Permit(Permit),
    Arena(Arc<Arena>),
}

impl Sim {
    pub fn answer_other_processes(&'static self) -> io::Result<()> {
        for registry in self.host.registries() {
            sys::spawn_helper("sim-host".to_owned(), move || {
                loop {
                    match Connection::accept(&registry.listener) {
                        // A sender that has exited needs no answer.
                        Ok(connection) => drop(self.serve(registry, &connection)),
                        // The most likely cause is that descriptors have run out.
                        Err(_) => thread::sleep(Duration::from_millis(10)),
                    }
                }
            })?;
        }
        Ok(())
    }

    fn serve(&self, registry: &'static Registry, connection: &Connection) -> io::Result<()> {
        let request = Request::decode(&connection.receive()?.0);
        match self.answer(request.ok_or(io::ErrorKind::InvalidData)?, registry, connection) {
            Ok((text, None)) => connection.send(&format!("0 {text}"), None),
            Ok((text, Some(Attachment::Arena(arena)))) => {
                connection.send(&format!("0 {text}"), Some(arena.fd()))
            }
            Ok((text, Some(Attachment::Permit(permit)))) => connection
                .send(&format!("0 {text}"), Some(permit.arena.fd()))
                .inspect_err(|_| permit.release()),
            Err(Failure { code, message }) => connection.send(&format!("{code} {message}"), None),
        }
    }

    fn answer(
        &self,
        request: Request,
        registry: &'static Registry,
        connection: &Connection,
    ) -> Result<(String, Option<Attachment>)> {
        match request {
            Request::Identify => {
                let pid = sys::peer_pid(connection.0.as_fd());
                let pid = pid.ok_or_else(|| failure!(RT_PARAM_INVALID, "not in this namespace"))?;
                Ok((pid.to_string(), None))
            }
            Request::Objects => {
                let counts = self.count_objects(None).into_iter().chain(self.gauges());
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
                let Approval { permit, offset, len, page, handles } =
                    self.approve_import(name, importer, registry.member(slot))?;
                let (size, number) = (permit.arena.size(), permit.number);
                let text = approval_text([size, number, offset, len, page], handles.len());
                Ok((text, Some(Attachment::Permit(permit))))
            }
            Request::Handle(name, index) => {
                let arena = self.exports.lock().handle(name, index)?;
                Ok((arena.size().to_string(), Some(Attachment::Arena(arena))))
            }
            Request::EndLostViews => {
                self.end_lost_views();
                Ok((String::new(), None))
            }
            Request::Share(number) => {
                let physical = self.shared_memory(number)?;
                let text = format!("{} {}", physical.arena.size(), physical.properties.attribute);
                Ok((text, Some(Attachment::Arena(physical.arena.clone()))))
            }
        }
    }

    pub fn ask_to_open(
        &self,
        exporter: Member,
        name: Name,
        importer: Importer,
    ) -> Result<Approval> {
        let broken = |error| failure!(RT_DRV_INTERNAL_ERROR, "cannot reach the exporter: {error}");
        let request = Request::Open(name, importer, exporter.registry.slot);
        let (text, fd) = exporter.ask(&request)?;
        let numbers: Vec<usize> = text.split(' ').map_while(|n| n.parse().ok()).collect();
        let (&[size, number, offset, len, page, ref rest @ ..], Some(fd)) = (&numbers[..], fd)
        else {
            return Err(broken(io::ErrorKind::InvalidData.into()));
        };
        let arena = self.imports.write().map_arena(fd.into(), size).map_err(broken)?;
        let permit = Permit { arena, number };
        let fetch = |index| {
            let (size, fd) = exporter.ask(&Request::Handle(name, index))?;
            // The kernel drops the descriptor if this process may open no more files.
            let (size, fd) = size.parse().ok().zip(fd).ok_or_else(|| {
                failure!(RT_DRV_INTERNAL_ERROR, "no file descriptor is left for handle {index}")
            })?;
            self.imports.write().map_arena(fd.into(), size).map_err(broken)
        };
        let handles = (0..rest.first().copied().unwrap_or(0)).map(fetch).collect::<Result<_>>();
        let handles = handles.inspect_err(|_| permit.release())?;
        Ok(Approval { permit, offset, len, page, handles })
    }
}

#[test]
fn an_import_is_asked_for_and_approved_in_the_words_of_released_simulators() {
    let name = Name { tgid: 1, serial: 2, chip: 3, sdid: 4 };
    let request = Request::Open(name, Importer { tgid: 5, sdid: 6, started: 7 }, 8);
    assert_eq!(request.encode(), "open 000000010000000000000002030000000004 5 6 7 8");
    assert_eq!(approval_text([9, 8, 7, 6, 5], 0), "9 8 7 6 5");
    assert_eq!(approval_text([9, 8, 7, 6, 5], 2), "9 8 7 6 5 2");
}
