//! A second process on the host, which reads one order per line from the test.

use std::ffi::{CStr, CString};
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use super::framework_abi::*;
use super::harness::{Variables, host_dir, rerun};

pub const ROLE: &str = "peer";
const REPLY: &str = "reply ";

pub struct Peer {
    pub process: Child,
    replies: BufReader<ChildStdout>,
}

/// Names and replies travel as lists of numbers.
fn numbers(bytes: &[u8]) -> Vec<usize> {
    bytes.iter().map(|&byte| byte.into()).collect()
}

fn bytes(numbers: &[usize]) -> Vec<u8> {
    numbers.iter().map(|&n| n.try_into().unwrap()).collect()
}

fn format(numbers: &[usize]) -> String {
    numbers.iter().map(|number| format!(" {number}")).collect()
}

fn parse(text: &str) -> (&str, Vec<usize>) {
    let mut words = text.split_whitespace();
    (words.next().unwrap(), words.map(|word| word.parse().unwrap()).collect())
}

impl Peer {
    pub fn start() -> Self {
        Self::start_with(&[], &[])
    }

    pub fn start_with(wrapper: &[&str], variables: Variables<'_>) -> Self {
        let mut command = rerun(wrapper, ROLE);
        command.env("NPUD_SIM_DIR", host_dir()).envs(variables.iter().copied());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut peer = Self { process, replies };
        peer.ask("set", &[0]).unwrap();
        peer
    }

    pub fn ask(&mut self, verb: &str, args: &[usize]) -> Result<Vec<usize>, i32> {
        writeln!(self.process.stdin.as_ref().unwrap(), "{verb}{}", format(args)).unwrap();
        let mut lines = (&mut self.replies).lines().map(Result::unwrap);
        let reply = lines.find_map(|line| Some(line.split_once(REPLY)?.1.to_owned()));
        match parse(&reply.expect("the peer has ended")) {
            ("0", values) => Ok(values),
            (code, _) => Err(code.parse().unwrap()),
        }
    }

    pub fn number(&mut self, verb: &str, args: &[usize]) -> u32 {
        self.ask(verb, args).unwrap()[0].try_into().unwrap()
    }

    pub fn tgid(&mut self) -> u32 {
        self.number("tgid", &[])
    }

    pub fn open(&mut self, name: &CStr) -> Result<Ptr, i32> {
        self.ask("open", &numbers(name.to_bytes())).map(|values| values[0])
    }

    pub fn read(&mut self, from: Ptr, len: usize) -> Result<Vec<u8>, i32> {
        self.ask("read", &[from, len]).map(|values| bytes(&values))
    }

    /// Makes the peer fill a page with the value and share it with this process.
    pub fn share_page(&mut self, value: u8) -> CString {
        self.share("share", value)
    }

    /// As `share_page`, with memory that the peer maps from a physical handle.
    pub fn share_mapping(&mut self, value: u8) -> CString {
        self.share("share_mapping", value)
    }

    fn share(&mut self, verb: &str, value: u8) -> CString {
        let args = [value.into(), std::process::id() as usize];
        CString::new(bytes(&self.ask(verb, &args).unwrap())).unwrap()
    }

    pub fn kill(&mut self) {
        // Waiting closes stdin, which has to stay open for a child that the peer forked.
        let stdin = self.process.stdin.take();
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.process.stdin = stdin;
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn serve_orders() {
    for line in io::stdin().lines() {
        let line = line.unwrap();
        let (verb, args) = parse(&line);
        match perform(verb, &args) {
            Ok(values) => println!("{REPLY}0{}", format(&values)),
            Err(code) => println!("{REPLY}{code}"),
        }
    }
}

fn perform(verb: &str, args: &[usize]) -> Result<Vec<usize>, i32> {
    let done = |code| if code == 0 { Ok(Vec::new()) } else { Err(code) };
    let int = |number: usize| i32::try_from(number).unwrap();
    match (verb, args) {
        ("set", &[device]) => done(aclrtSetDevice(int(device))),
        ("link", &[peer]) => done(aclrtDeviceEnablePeerAccess(int(peer), 0)),
        ("tgid", []) => Ok(vec![get(|out| rtDeviceGetBareTgid(out)) as usize]),
        ("pid", []) => Ok(vec![std::process::id() as usize]),
        ("devices", []) => Ok(vec![get(|out| aclrtGetDeviceCount(out)) as usize]),
        ("info", &[info]) => Ok(vec![device_info(0, 0, int(info)) as usize]),
        ("malloc", &[size]) => attempt(|out| aclrtMallocAlign32(out, size, 0)).map(|at| vec![at]),
        ("range", &[at]) => Ok(<[usize; 2]>::from(range_of(at)).into()),
        ("read", &[from, len]) => read(from, len).map(|bytes| numbers(&bytes)),
        ("fill", &[to, value, len]) => done(aclrtMemset(to, len, int(value), len)),
        ("copy", &[to, from, len]) => {
            done(copy_async(to, from, len, 0)).and_then(|_| done(aclrtSynchronizeStream(0)))
        }
        ("open", name) => open(&CString::new(bytes(name)).unwrap()).map(|at| vec![at]),
        ("close", &[at]) => done(rtIpcCloseMemory(at)),
        ("share" | "share_mapping", &[value, tgid]) => {
            let page = if verb == "share" { pages(4096) } else { map(physical())? };
            ok(aclrtMemset(page, 4096, int(value), 4096));
            let name = export(page, 4096)?;
            done(allow(&name, tgid.try_into().unwrap())).map(|_| numbers(name.to_bytes()))
        }
        ("view", &[at, len]) => Ok(vec![view(at, len)]),
        ("peek", &[at]) => Ok(peek(at).into_iter().map(usize::from).collect()),
        // Returns a handle that is full of the value, its shareable handle, and its address.
        ("export_handle", &[value]) => {
            let (handle, mut shareable) = (physical(), 0);
            let at = map(handle)?;
            ok(aclrtMemset(at, GRAIN, int(value), GRAIN));
            done(aclrtMemExportToShareableHandle(handle, 0, 0, &mut shareable))?;
            Ok(vec![handle, shareable, at])
        }
        ("list", &[shareable, tgid]) => {
            done(aclrtMemSetPidToShareableHandle(shareable, &tgid.try_into().unwrap(), 1))
        }
        ("import_handle", &[shareable]) => Ok(vec![map(import_handle(shareable)?)?]),
        ("import_fabric", fabric @ [_, ..]) if fabric.len() == 16 => {
            Ok(vec![map(attempt(|out| {
                aclrtMemImportFromShareableHandleV2(fabric.as_ptr(), 2, 0, out)
            })?)?])
        }
        ("free_handle", &[handle, at]) => {
            done(aclrtUnmapMem(at)).and(done(aclrtFreePhysical(handle)))
        }
        ("fork", []) => {
            fork_idle_child();
            Ok(Vec::new())
        }
        _ => panic!("no such order: {verb} {args:?}"),
    }
}

/// The child keeps every descriptor, and ends when the test closes the peer's stdin.
fn fork_idle_child() {
    let (fd, events, revents) = (0, 0, 0);
    let mut hangup = libc::pollfd { fd, events, revents };
    // SAFETY: the child makes only async-signal-safe calls, on a live pollfd.
    unsafe {
        if libc::fork() == 0 {
            libc::poll(&mut hangup, 1, 60_000);
            libc::_exit(0);
        }
    }
}
