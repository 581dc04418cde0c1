//! `npud run`

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use bytesize::ByteSize;
use npud_client::{Argument, Buffer, Device, Launch};
use npud_object::read_within;
use npud_text::table;

use super::list::ObjectFiles;
use super::npy::{self, Layout};
use crate::cli::options::{self, DEVICE_HELP, Target};
use crate::limits::TILING_BYTES as TILING;

const ARGUMENTS_HELP: &str = "\
Each of ARGS is one argument of the kernel, in order:
  FILE.npy, in:FILE        the address of that array
  out:FILE:TYPE:SHAPE      of a zeroed array that is then saved, as in out:c.npy:f32:32x64
  inout:FILE               of that array, which is then saved over the file
  TYPE:VALUE               a scalar: i8, i16, i32, i64, u8, u16, u32, u64, f32 or f64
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
    #[command(flatten)]
    daemon: Target,
}

struct Output {
    path: PathBuf,
    layout: Layout,
    buffer: Buffer,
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
    let (mut launch, mut outputs) =
        (Launch::new(&function, args.blocks).repeat(args.repeat), Vec::new());
    for text in &args.args {
        let parsed = argument(text, &device, &mut outputs).await;
        launch = launch.arg(parsed.with_context(|| format!("the argument {text:?}"))?);
    }
    let mut times = client.time(args.timeout.into_iter().fold(launch, Launch::timeout)).await?;

    for Output { path, layout, buffer } in outputs {
        let data = buffer.read(0, layout.size_bytes()?).await?;
        layout.save(&path, &data).with_context(|| format!("could not write {}", path.display()))?;
    }
    times.sort();
    let summary = match times[..] {
        [least, .., most] => format!(
            "{} runs, median {:.1?}, from {least:.1?} to {most:.1?}",
            times.len(),
            times[times.len() / 2]
        ),
        _ => format!("{:.1?}", times.iter().sum::<Duration>()),
    };
    let place = if device.info().await?.simulated {
        "a host twin's time, on simulated device"
    } else {
        "on device"
    };
    let function = table::printable(&args.function);
    Ok(writeln!(io::stdout(), "{function}: {summary} ({place} {})", device.id())?)
}

async fn argument(text: &str, device: &Device, outputs: &mut Vec<Output>) -> Result<Argument> {
    let (kind, value) = text.split_once(':').unwrap_or((text, ""));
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
        "tiling" if value.ends_with(".npy") => Argument::tiling(npy::load(value.as_ref())?.1),
        "tiling" => Argument::tiling(read_within(value.as_ref(), TILING.most, TILING.what)?),
        "in" => (&upload(value, device).await?.1).into(),
        "inout" => {
            let (layout, buffer) = upload(value, device).await?;
            add_output(value, layout, buffer, outputs)?
        }
        "out" => {
            let [shape, dtype, path] = value.rsplitn(3, ':').collect::<Vec<_>>()[..] else {
                bail!("an output needs a type and a shape, as in out:c.npy:f32:32x64");
            };
            let layout = Layout::parse(dtype, shape)?;
            let buffer = device.allocate(layout.size_bytes()?.max(1)).await?;
            add_output(path, layout, buffer, outputs)?
        }
        _ if text.ends_with(".npy") => (&upload(text, device).await?.1).into(),
        _ => bail!(
            "it is none of the forms in `npud run --help`; a number needs its type, as in u64:1024"
        ),
    })
}

async fn upload(path: &str, device: &Device) -> Result<(Layout, Buffer)> {
    let (layout, data) = npy::load(path.as_ref())?;
    let buffer = device.allocate(layout.size_bytes()?.max(1)).await?;
    buffer.write(0, data).await?;
    Ok((layout, buffer))
}

fn add_output(
    path: &str,
    layout: Layout,
    buffer: Buffer,
    outputs: &mut Vec<Output>,
) -> Result<Argument> {
    // Report a bad path now, and not after a long run.
    let (path, argument) = (npy::destination(path.as_ref())?, Argument::from(&buffer));
    ensure!(outputs.iter().all(|output| output.path != path), "two outputs have that file");
    outputs.push(Output { path, layout, buffer });
    Ok(argument)
}
