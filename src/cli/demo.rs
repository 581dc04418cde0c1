//! `npud demo`: the main job, across four processes, on simulated chips.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use npud_client::{
    Client, Comparison, Eviction, Grant, Launch, Signal, Transfer, VISIBLE_DEVICES, Wait,
};
use npud_keeper::Files;
use npud_process::{StopSignals, child};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

const SOCKET: &str = "npud.sock";
const ELEMENTS: u16 = 1024;
const VECTOR_BYTES: u64 = ELEMENTS as u64 * 4;
/// The signal word follows the sum, in the same buffer.
const WORD: u64 = VECTOR_BYTES;
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Acts as the second process, and attaches this buffer
    #[arg(long, hide = true, requires = "socket")]
    import: Option<u64>,
    #[arg(long, hide = true, requires = "import")]
    socket: Option<PathBuf>,
}

macro_rules! say {
    ($($text:tt)*) => { writeln!(io::stdout(), $($text)*)? };
}

pub async fn run(args: Args) -> Result<()> {
    if let (Some(buffer), Some(socket)) = (args.import, &args.socket) {
        return second_process(socket, buffer).await;
    }
    // Without this, a signal would end the demo before it has removed its folder.
    let mut stop = StopSignals::catch()?;
    let folder = child::temporary_folder("npud-demo-")?;
    let mut processes = Processes::start(folder.path()).await?;
    tokio::select! {
        outcome = tokio::time::timeout(TIMEOUT, all_steps(&mut processes)) => outcome.context("the demo ran out of time")??,
        () = stop.received() => bail!("interrupted"),
    }
    let Processes { mut daemon, mut keeper, .. } = processes;
    ensure!(child::terminate(&mut daemon).await?.success(), "the daemon did not stop cleanly");
    ensure!(keeper.wait().await?.success(), "the keeper did not stop cleanly");
    let violations = npud_sim::inspect::violations(&folder.path().join("sim"))?;
    ensure!(violations.is_empty(), "the simulator saw: {}", violations.join("; "));
    say!("10. Evicted the set, and stopped. The simulator saw no misuse of CANN, and no leak.");
    say!("ok");
    Ok(())
}

/// The keeper is a child of the demo, and is not detached, so that it cannot outlive the demo.
struct Processes {
    folder: PathBuf,
    daemon: Child,
    keeper: Child,
}

impl Processes {
    fn command(folder: &Path, subcommand: &str) -> Result<Command> {
        let mut command = child::subcommand(subcommand, &crate::config::variables())?;
        command.env_remove(VISIBLE_DEVICES).env("NPUD_LOG", "warn");
        command.env("NPUD_SIM_DIR", folder.join("sim")).env("NPUD_SIM_DEVICES", "2");
        command.args(["--sim", "--keeper-dir"]).arg(folder).stdin(Stdio::null());
        Ok(command)
    }

    fn start_daemon(folder: &Path) -> Result<Child> {
        Ok(Self::command(folder, "serve")?.arg("--socket").arg(folder.join(SOCKET)).spawn()?)
    }

    async fn start(folder: &Path) -> Result<Self> {
        let mut keeper = Self::command(folder, "keeper")?.args(["--device", "1"]).spawn()?;
        while !(Files { folder: folder.to_owned(), device: 1 }).socket().exists() {
            ensure!(keeper.try_wait()?.is_none(), "the keeper ended early");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(Self { folder: folder.to_owned(), daemon: Self::start_daemon(folder)?, keeper })
    }

    async fn connect(&mut self) -> Result<Client> {
        loop {
            if let Ok(client) = Client::connect_unix(self.folder.join(SOCKET)).await {
                return Ok(client);
            }
            if let Some(status) = self.daemon.try_wait()? {
                bail!("the daemon ended early, with {status}");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

async fn all_steps(processes: &mut Processes) -> Result<()> {
    let client = processes.connect().await?;
    let sum = main_job(&client, &processes.folder.join(SOCKET)).await?;

    let buffer = client.physical_device(1).allocate_shareable(VECTOR_BYTES).await?;
    buffer.write(0, to_bytes(&sum)).await?;
    let mut draft = client.create_set("sum", None).await?;
    draft.add_buffer(&buffer).await?;
    draft.commit(Default::default(), vec![]).await?;
    processes.daemon.kill().await?;
    processes.daemon = Processes::start_daemon(&processes.folder)?;
    let client = processes.connect().await?;
    let seen = client.lookup_set("sum", None).await?.buffers[0].read(0, VECTOR_BYTES).await?;
    check("the sum after the restart", &to_floats(&seen), &sum)?;
    say!(
        "9. Kept the sum as a resident set, killed the daemon with SIGKILL, and started another. \
         It reads the same {VECTOR_BYTES} bytes."
    );
    Ok(client.evict_set("sum", Eviction::Wait(None)).await?)
}

/// Returns the sum that it has computed.
async fn main_job(client: &Client, socket: &Path) -> Result<Vec<f32>> {
    let devices = client.devices().await?;
    ensure!(devices.len() == 2, "the daemon has {} chips, not 2", devices.len());
    say!("1. Started a daemon with 2 simulated {} chips. No NPU is involved.", devices[0].soc_name);
    let (first, second) = (client.physical_device(0), client.physical_device(1));

    let a: Vec<f32> = (0..ELEMENTS).map(f32::from).collect();
    let b: Vec<f32> = a.iter().map(|a| 1000.0 - a / 4.0).collect();
    let expected: Vec<f32> = a.iter().zip(&b).map(|(a, b)| a + b).collect();
    let allocate = || first.allocate(VECTOR_BYTES);
    let (left, right, sum) = tokio::try_join!(allocate(), allocate(), allocate())?;
    left.write(0, to_bytes(&a)).await?;
    right.write(0, to_bytes(&b)).await?;
    say!("2. Uploaded two vectors to chip 0: a = {}, b = {}", preview(&a), preview(&b));

    let module = first.load_module(npud_sim::kernel_object(), None).await?;
    let add = module.function("add_f32")?;
    let launch = Launch::new(&add, 1).args([&sum, &left, &right]).arg(u64::from(ELEMENTS));
    client.launch(launch).await?;
    check("the sum on chip 0", &to_floats(&sum.read(0, VECTOR_BYTES).await?), &expected)?;
    say!("3. Launched add_f32: a + b = {}", preview(&expected));

    let shared = second.allocate_shareable(VECTOR_BYTES + 4).await?;
    let uid = client.identity().uid.context("the daemon sees no uid")?;
    shared.grant(Grant::attach_by_user(uid)).await?;
    let mut importer = Importer::start(socket, shared.handle())?;
    let bare_tgid: u32 = importer.report().await?.parse()?;
    ensure!(
        Some(bare_tgid) == importer.process.id(),
        "the daemon whitelisted {bare_tgid}, which is not the second process"
    );
    say!(
        "4. A second process attached a shareable buffer on chip 1, by its bare TGID {bare_tgid}."
    );

    let transfer = Transfer::new(&shared, &sum, VECTOR_BYTES);
    client.put_signal(&[transfer], Signal::set(shared.at(WORD), 1)).await?;
    say!("5. Put the sum into that buffer, with a signal.");
    let seen: Vec<f32> = serde_json::from_str(&importer.report().await?)?;
    check("the sum in the second process", &seen, &expected)?;
    say!(
        "6. It woke, and read {} with aclrtMemcpy on its own mapping. All {ELEMENTS} values match.",
        preview(&seen)
    );

    shared.free().await?;
    let held = second.info().await?.allocated_bytes;
    ensure!(
        held == VECTOR_BYTES + 4,
        "chip 1 has {held} bytes allocated while the buffer is still attached"
    );
    say!(
        "7. Freed the buffer. Chip 1 still has {held} bytes allocated: the attachment holds them."
    );
    importer.process.kill().await?;
    let killed = Instant::now();
    while second.info().await?.allocated_bytes != 0 {
        ensure!(
            killed.elapsed() < Duration::from_secs(2),
            "the memory did not come back within 2 s"
        );
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    say!(
        "8. Killed the second process with SIGKILL. Chip 1 has 0 bytes allocated, {:.1?} later.",
        killed.elapsed()
    );
    Ok(expected)
}

struct Importer {
    process: Child,
    reports: Lines<BufReader<ChildStdout>>,
}

impl Importer {
    fn start(socket: &Path, buffer: u64) -> Result<Self> {
        let mut process = Command::from(child::command()?)
            .env_remove(VISIBLE_DEVICES)
            .env_remove("NPUD_CANN_DIR")
            .env_remove("NPUD_SIM_DIR")
            .kill_on_drop(true)
            .args(["demo", "--import", &buffer.to_string(), "--socket"])
            .arg(socket)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let reports = BufReader::new(process.stdout.take().context("no pipe")?).lines();
        Ok(Self { process, reports })
    }

    async fn report(&mut self) -> Result<String> {
        self.reports.next_line().await?.context("the second process ended early")
    }
}

async fn second_process(socket: &Path, buffer: u64) -> Result<()> {
    let client = Client::connect_unix(socket).await?;
    let shared = client.buffer(buffer).await?;
    let mapping = shared.attach().await?;
    say!("{}", mapping.bare_tgid());
    client.wait(Wait::until(shared.at(WORD), Comparison::Eq, 1).timeout(TIMEOUT)).await?;
    say!("{}", serde_json::to_string(&to_floats(&mapping.read(0, VECTOR_BYTES).await?))?);
    // Stay attached until this process is killed, or until the demo ends.
    tokio::io::stdin().read_to_end(&mut Vec::new()).await?;
    Ok(())
}

fn check(what: &str, seen: &[f32], expected: &[f32]) -> Result<()> {
    let (count, expected_count) = (seen.len(), expected.len());
    ensure!(count == expected_count, "{what} has {count} values, not {expected_count}");
    for (index, (seen, expected)) in seen.iter().zip(expected).enumerate() {
        ensure!(seen == expected, "{what} has {seen} at index {index}, not {expected}");
    }
    Ok(())
}

fn to_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn to_floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn preview(values: &[f32]) -> String {
    let start: Vec<_> = values.iter().take(3).map(f32::to_string).collect();
    format!("[{}, ...]", start.join(", "))
}
