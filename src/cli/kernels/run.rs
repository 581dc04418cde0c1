//! `npud run`

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use bytesize::ByteSize;
use half::{bf16, f16};
use npud_client::{Argument, Buffer, Device, Launch};
use npud_text::table;
use serde::Serialize;

use super::array_file::{self, Array, Raw, has_extension};
use super::element::parse_half;
use super::golden::{Comparison, Golden, Tolerance};
use super::list::ObjectFiles;
use super::npy::Layout;
use crate::cli::options::{self, DEVICE_HELP, Target};
use crate::limits::TILING_BYTES as TILING;

const ARGUMENTS_HELP: &str = "\
Each of ARGS is one argument of the kernel, in order:
  FILE, in:FILE            the address of that .npy file's array, or of that raw file's bytes
  out:FILE:TYPE:SHAPE      of a zeroed array that is then saved, as in out:c.npy:f32:32x64;
                           a file that is not named .npy gets only the raw bytes
  inout:FILE               of that array, which is then saved over the file
  TYPE:VALUE               a scalar: i8 to i64, u8 to u64, f16, bf16, f32 or f64
  bytes:FILE               like in:FILE, even if the raw bytes look like another format
  tiling:FILE              the address of that file's bytes, or of a .npy file's data
  raw:HEX                  these bytes, by value
  workspace:SIZE           the address of scratch memory, as in workspace:16MiB
  null, sync               a null address; the hardware sync address";

#[derive(clap::Args)]
#[command(after_help = ARGUMENTS_HELP)]
pub struct Args {
    #[command(flatten)]
    files: ObjectFiles,
    /// The function's name, or its tiling key
    function: String,
    args: Vec<String>,
    #[arg(long, default_value = "0", help = DEVICE_HELP)]
    device: u32,
    /// The block count
    #[arg(long, default_value = "1")]
    blocks: u32,
    /// Run the kernel this many times, up to 1000; the outputs are saved after the last run
    #[arg(long, default_value = "1", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// How long one run may take [default: the daemon's]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Compare an output with a golden file, and fail if they differ; with several outputs, name one
    #[arg(long, value_name = "[OUTPUT=]GOLDEN")]
    expect: Vec<String>,
    #[command(flatten)]
    tolerance: Tolerance,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

struct Output {
    /// The file, as the command line names it.
    name: String,
    path: PathBuf,
    /// A raw file that was an input has no layout.
    layout: Option<Layout>,
    is_npy: bool,
    size: u64,
    buffer: Buffer,
    golden: Option<Golden>,
}

#[derive(Serialize)]
struct Report {
    function: String,
    device: u32,
    simulated: bool,
    /// The time of each run.
    seconds: Vec<f64>,
    outputs: Vec<SavedOutput>,
}

#[derive(Serialize)]
struct SavedOutput {
    file: String,
    bytes: u64,
    comparison: Option<Comparison>,
}

/// Makes a kernel's arguments, and remembers its outputs.
struct Arguments<'a> {
    device: &'a Device,
    /// No array can be larger than the chip's memory.
    most_bytes: u64,
    outputs: Vec<Output>,
}

pub async fn run(args: Args) -> Result<()> {
    let (object, sidecar) = args.files.read()?;
    let client = args.daemon.connect().await?;
    let device = options::device(&client, args.device).await?;
    let module = device.load_module(object, sidecar.as_deref()).await?;
    let function = match args.function.parse() {
        Ok(entry) => module.function_by_entry(entry),
        Err(_) => module.function(&args.function),
    }?;
    ensure!(
        !function.takes_sync_address() || args.args.first().is_some_and(|first| first == "sync"),
        "this kernel synchronizes its cores, so its first argument must be `sync`"
    );
    let (info, mut launch) =
        (device.info().await?, Launch::new(&function, args.blocks).repeat(args.repeat));
    let most_bytes = info.memory.map_or(u64::MAX, |memory| memory.total_bytes);
    let mut arguments = Arguments { device: &device, most_bytes, outputs: Vec::new() };
    for text in &args.args {
        let parsed = arguments.parse(text).await;
        launch = launch.arg(parsed.with_context(|| format!("the argument {text:?}"))?);
    }
    for text in &args.expect {
        arguments.expect(text).with_context(|| format!("--expect {text:?}"))?;
    }
    let mut goldens = arguments.outputs.iter().filter_map(|output| output.golden.as_ref());
    goldens.try_for_each(|golden| golden.check_takes(&args.tolerance))?;
    let times = client.time(args.timeout.into_iter().fold(launch, Launch::timeout)).await?;

    let (seconds, mut outputs) = (times.iter().map(Duration::as_secs_f64).collect(), Vec::new());
    for output in arguments.outputs {
        outputs.push(output.save(&args.tolerance).await?);
    }
    let differs = |it: &&SavedOutput| it.comparison.as_ref().is_some_and(|it| it.mismatches > 0);
    let wrong = outputs.iter().find(differs).map(|output| output.file.clone());
    let (function, simulated) = (args.function, info.simulated);
    let report = Report { function, device: device.id(), simulated, seconds, outputs };
    table::print(args.json, report, |text, report| {
        let place = if simulated { "a host twin's time, on simulated device" } else { "on device" };
        let function = table::printable(&report.function);
        writeln!(text, "{function}: {} ({place} {})", summary(times), report.device)?;
        for SavedOutput { file, comparison, .. } in &report.outputs {
            if let Some(comparison) = comparison {
                writeln!(text, "{}: {comparison}", table::printable(file))?;
            }
        }
        Ok(())
    })?;
    wrong.map_or(Ok(()), |file| bail!("the output {file:?} differs from its golden file"))
}

fn summary(mut times: Vec<Duration>) -> String {
    times.sort();
    match times[..] {
        [least, .., most] => format!(
            "{} runs, median {:.1?}, from {least:.1?} to {most:.1?}",
            times.len(),
            times[times.len() / 2]
        ),
        _ => format!("{:.1?}", times.iter().sum::<Duration>()),
    }
}

impl Output {
    async fn save(self, tolerance: &Tolerance) -> Result<SavedOutput> {
        let Self { name, path, layout, is_npy, size, buffer, golden } = self;
        let data = buffer.read(0, size).await?;
        array_file::save(&path, layout.as_ref().filter(|_| is_npy), &data)
            .with_context(|| format!("could not write {}", path.display()))?;
        let comparison = golden.map(|golden| golden.compare(&data, tolerance));
        Ok(SavedOutput { file: name, bytes: size, comparison })
    }
}

impl Arguments<'_> {
    async fn parse(&mut self, text: &str) -> Result<Argument> {
        let (kind, value) = text.split_once(':').unwrap_or((text, ""));
        let is_file = |path: &Path| {
            has_extension(path, "npy") || has_extension(path, "bin") || path.is_file()
        };
        Ok(match kind {
            "null" if value.is_empty() => Argument::null(),
            "sync" if value.is_empty() => Argument::sync_address(),
            "i8" => value.parse::<i8>()?.into(),
            "i16" => value.parse::<i16>()?.into(),
            "i32" => value.parse::<i32>()?.into(),
            "i64" => value.parse::<i64>()?.into(),
            "u8" => value.parse::<u8>()?.into(),
            "u16" => value.parse::<u16>()?.into(),
            "u32" => value.parse::<u32>()?.into(),
            "u64" => value.parse::<u64>()?.into(),
            "f32" => value.parse::<f32>()?.into(),
            "f64" => value.parse::<f64>()?.into(),
            "workspace" => Argument::workspace(value.parse::<ByteSize>().map_err(Error::msg)?.0),
            "raw" => Argument::raw(hex::decode(value)?, 8),
            "f16" => {
                parse_half(value, |it| (f16::from_f64(it).to_bits(), f16::from_f64(it).into()))?
                    .into()
            }
            "bf16" => {
                parse_half(value, |it| (bf16::from_f64(it).to_bits(), bf16::from_f64(it).into()))?
                    .into()
            }
            "tiling" => Argument::tiling(
                array_file::read(value.as_ref(), Raw::Anything, TILING.most as u64)?.data,
            ),
            "bytes" => (&self.upload(value, Raw::Anything).await?.2).into(),
            "in" => (&self.upload(value, Raw::Elements).await?.2).into(),
            "inout" => {
                let (layout, size, buffer) = self.upload(value, Raw::Elements).await?;
                self.add_output(value, layout.is_some(), layout, size, buffer)?
            }
            "out" => {
                let [shape, dtype, path] = value.rsplitn(3, ':').collect::<Vec<_>>()[..] else {
                    bail!("an output needs a type and a shape, as in out:c.npy:f32:32x64");
                };
                let layout = Layout::parse(dtype, shape)?;
                let size = layout.size_bytes()?;
                let buffer = self.device.allocate(size.max(1)).await?;
                self.add_output(
                    path,
                    has_extension(path.as_ref(), "npy"),
                    Some(layout),
                    size,
                    buffer,
                )?
            }
            _ if is_file(text.as_ref()) => (&self.upload(text, Raw::Elements).await?.2).into(),
            _ => bail!(
                "it is none of the forms in `npud run --help`; a number needs its type, as in u64:1024"
            ),
        })
    }

    async fn upload(&self, path: &str, raw: Raw) -> Result<(Option<Layout>, u64, Buffer)> {
        let Array { layout, data } = array_file::read(path.as_ref(), raw, self.most_bytes)?;
        let size = data.len() as u64;
        ensure!(size > 0 || layout.is_some(), "it is empty");
        let buffer = self.device.allocate(size.max(1)).await?;
        buffer.write(0, data).await?;
        Ok((layout, size, buffer))
    }

    fn add_output(
        &mut self,
        name: &str,
        is_npy: bool,
        layout: Option<Layout>,
        size: u64,
        buffer: Buffer,
    ) -> Result<Argument> {
        // Report a bad path now, and not after a long run.
        let (path, argument) = (array_file::destination(name.as_ref())?, Argument::from(&buffer));
        ensure!(
            self.outputs.iter().all(|output| output.path != path),
            "two outputs have that file"
        );
        let name = name.to_owned();
        self.outputs.push(Output { name, path, layout, is_npy, size, buffer, golden: None });
        Ok(argument)
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        let position = |file: &str| {
            let path = array_file::real_path(file.as_ref()).ok()?;
            self.outputs.iter().position(|output| output.path == path)
        };
        // Either file's name may contain `=`.
        let split = |(at, _)| Some((position(&text[..at])?, &text[at + 1..]));
        let (index, file) = match (text.match_indices('=').find_map(split), self.outputs.len()) {
            (Some(named), _) => named,
            (None, 0) => bail!("the kernel has no output to compare"),
            (None, 1) => (0, text),
            (None, _) => bail!("it must name one of the outputs, as in c.npy=golden.npy"),
        };
        ensure!(position(file).is_none(), "an output would overwrite that golden file");
        let (golden, output) = (
            array_file::read(file.as_ref(), Raw::Elements, self.most_bytes)?,
            &mut self.outputs[index],
        );
        ensure!(output.golden.is_none(), "that output has a golden file already");
        output.golden = Some(Golden::new(file, golden, output.layout.as_ref(), output.size)?);
        Ok(())
    }
}
