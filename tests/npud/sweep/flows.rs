//! The main flows. Each step can be done twice, and each flow checks the bytes that it moves.

use npud_client::{
    Argument, Comparison, Eviction, Grant, Grantee, Launch, MarkKind, MemoryKind, Name, Result,
    Signal, StreamOptions, TeamShape, Transfer, Wait,
};

use super::trial::Trial;
use crate::support::*;

/// Too much for a synchronous copy.
const SIZE: u64 = 20_000;
const LEN: usize = 20_000;

/// For work that is meant to fail.
fn expecting(reason: &str, outcome: Result<()>) -> Result<()> {
    match outcome {
        Ok(()) => panic!("it should have failed with {reason}"),
        Err(error) if error.reason() == reason => Ok(()),
        other => other,
    }
}

pub async fn least(trial: &Trial<'_>) -> Result<()> {
    trial.holds(&trial.buffer(0, &[1; LEN]).await?, &[1; LEN]).await
}

pub async fn memory(trial: &Trial<'_>) -> Result<()> {
    let device = trial.client.physical_device(0);
    let small = trial.step(async || device.allocate(100).await).await?;
    trial.holds(&small, &[0; 100]).await?;
    trial.step(async || small.write(1, pattern(1, 98)).await).await?;
    trial.holds(&small, &[&[0], &*pattern(1, 98), &[0]].concat()).await?;

    let large = trial.step(async || device.allocate_shareable(MIB + 1).await).await?;
    trial.step(async || large.fill(1, MIB, 7).await).await?;
    trial.step(async || large.fill(2, 2, 8).await).await?;
    trial.step(async || large.write(4, pattern(2, SIZE)).await).await?;
    let pieces = || tokio_stream::iter([pattern(3, SIZE).into()]);
    trial.step(async || large.upload(4 + SIZE, SIZE, pieces()).await).await?;
    let expected = [&[0, 7, 8, 8], &*pattern(2, SIZE), &pattern(3, SIZE), &[7]].concat();
    let seen = trial.step(async || large.read(0, 2 * SIZE + 5).await).await?;
    assert_same(&seen, &expected, "the large buffer");
    large.free().await
}

pub async fn copies(trial: &Trial<'_>) -> Result<()> {
    let (client, data) = (&trial.client, pattern(1, SIZE));
    let src = trial.buffer(0, &data).await?;
    for chip in [0, 1] {
        let dst = trial.buffer(chip, &[9; LEN]).await?;
        // Aligned, equally misaligned, differently misaligned, and from the host.
        let transfers = [
            Transfer::new(&dst, &src, 1000),
            Transfer::new(dst.at(1000), src.at(1000), 1000),
            Transfer::new(dst.at(2000), src.at(1), 1000),
            Transfer::from_host(dst.at(3001), data[3001..].to_vec()),
        ];
        trial.step(async || client.copy(&transfers).await).await?;
        trial.holds(&dst, &[&data[..2000], &data[1..1001], &[9], &data[3001..]].concat()).await?;
    }
    trial.holds(&src, &data).await
}

async fn load(trial: &Trial<'_>, names: &[&str]) -> Result<npud_client::Module> {
    let (device, object) = (trial.client.physical_device(0), npud_sim::kernel_object_naming(names));
    trial.step(async || device.load_module(object.clone(), None).await).await
}

pub async fn launches(trial: &Trial<'_>) -> Result<()> {
    let (client, module) = (&trial.client, load(trial, &["add_f32", "copy_bytes"]).await?);
    let (input, out) = (trial.buffer(0, &floats(&[1.5])).await?, trial.buffer(0, &[0; 8]).await?);
    let add = Launch::new(&module.function("add_f32")?, 1).args([&out, &input, &input]).arg(1_u64);
    let times = trial.step(async || client.time(add.clone().repeat(2)).await).await?;
    assert_eq!(times.len(), 2);
    let copy = Launch::new(&module.function("copy_bytes")?, 1).arg(out.at(4));
    let copy = copy.arg(Argument::tiling(floats(&[5.0]))).arg(4_u64).arg(Argument::workspace(64));
    trial.step(async || client.launch(copy.clone()).await).await?;
    trial.holds(&out, &floats(&[3.0, 5.0])).await
}

/// The fault meets the daemon's own handling of a failure.
pub async fn stopped_kernels(trial: &Trial<'_>) -> Result<()> {
    let (client, module) = (&trial.client, load(trial, &["fault", "sleep_us"]).await?);
    let buffer = trial.buffer(0, &[1; 8]).await?;
    let fault = Launch::new(&module.function("fault")?, 1).arg(&buffer);
    trial.step(async || expecting("DEVICE_FAULT", client.launch(fault.clone()).await)).await?;
    trial.holds(&buffer, &[1; 8]).await?;

    let slow = Launch::new(&module.function("sleep_us")?, 1).arg(60_000_u64).arg(&buffer);
    let slow = slow.timeout(millis(1));
    // A busy machine may not look before the kernel has ended, so it is tried until it times out.
    let time_out = async || loop {
        if let Err(error) = client.launch(slow.clone()).await {
            return expecting("KERNEL_TIMEOUT", Err(error));
        }
    };
    trial.step(time_out).await?;
    drop((slow, fault));
    buffer.free().await
}

pub async fn streams_and_events(trial: &Trial<'_>) -> Result<()> {
    let (device, module) = (trial.client.physical_device(0), load(trial, &["copy_bytes"]).await?);
    let options = StreamOptions { priority: 1, ..Default::default() };
    let writer = trial.step(async || device.create_stream_with(options).await).await?;
    let reader = trial.step(async || device.create_stream().await).await?;
    let (start, end) = (device.create_event().await?, device.create_event().await?);
    let (src, dst) = (trial.buffer(0, &[0; LEN]).await?, trial.buffer(0, &[0; LEN]).await?);
    let copy = Launch::new(&module.function("copy_bytes")?, 1).args([&dst, &src]).arg(SIZE);
    let expected = [&[7], &pattern(1, SIZE)[1..]].concat();
    let pipeline = async || {
        let _ = (writer.acknowledge(), reader.acknowledge());
        writer.record(&start).await?;
        writer.write(&src, pattern(1, SIZE)).await?;
        writer.mark(MarkKind::Instant, "written", 0).await?;
        writer.launch(copy.clone()).await?;
        writer.fill(&dst, 1, 7).await?;
        writer.record(&end).await?;
        let read = async {
            reader.wait_event(&end, None).await?;
            let read = reader.read(&dst, SIZE).await?;
            reader.synchronize().await?;
            assert_same(&read.await?, &expected, "what the event had announced");
            Ok(())
        };
        let read = read.await;
        writer.synchronize().await.and(read)
    };
    trial.step(pipeline).await?;
    trial.step(async || end.since(&start).await).await?;
    trial.holds(&dst, &expected).await
}

pub async fn signals(trial: &Trial<'_>) -> Result<()> {
    let (client, data) = (&trial.client, pattern(1, SIZE));
    let (src, dst) = (trial.buffer(1, &data).await?, trial.buffer(0, &[0; LEN]).await?);
    let words = trial.buffer(0, &[0; 8]).await?;
    let hand_over = async || {
        // An attempt that failed may have raised the signal, but only behind its data.
        if client.fetch(&words).await? == 0 {
            let (waiter, word) = (client.clone(), words.clone());
            let waiter =
                async move { waiter.wait(Wait::until(&word, Comparison::Ne, 0)).await.map(drop) };
            let (waiter, put) = (tokio::spawn(waiter), [Transfer::new(&dst, &src, SIZE)]);
            let put = client.put_signal(&put, Signal::add(&words, 5)).await;
            put.inspect_err(|_| waiter.abort())?;
            waiter.await.unwrap()?;
        }
        Ok(())
    };
    trial.step(hand_over).await?;
    trial.holds(&dst, &data).await?;

    trial.step(async || client.signal(Signal::set(words.at(4), -1)).await).await?;
    let once = Signal::add(words.at(4), 3).request_id("once");
    if let Err(error) = client.signal(once).await {
        trial.accept(&error);
    }
    let retried = client.signal(once).await.inspect_err(|error| trial.accept(error));
    let word = trial.step(async || client.fetch(words.at(4)).await).await?;
    assert!(word == 2 || (word == -1 && retried.is_err()), "{word} after {retried:?}");
    assert_eq!(trial.step(async || client.fetch(&words).await).await?, 5);
    Ok(())
}

pub async fn sharing(trial: &Trial<'_>) -> Result<()> {
    let (mut importer, buffer) =
        (Actor::start(trial.daemon).await, trial.buffer(0, &pattern(1, SIZE)).await?);
    buffer.grant(Grant::attach_by_lease(importer.lease)).await?;
    trial.step(async || importer.attempt(format!("attach {}", buffer.handle())).await).await?;
    importer.must("holds 1").await;
    importer.must("put 2").await;
    trial.holds(&buffer, &pattern(2, SIZE)).await?;
    trial.step(async || buffer.revoke(Grantee::Lease(importer.lease)).await).await?;
    assert_eq!(trial.daemon.live("ipc_name"), 0, "the revoked importer's name is still there");

    // This name goes with the memory, once its importer has died.
    buffer.grant(Grant::attach_by_lease(importer.lease)).await?;
    trial.step(async || importer.attempt(format!("attach {}", buffer.handle())).await).await?;
    buffer.free().await?;
    importer.must("holds 2").await;
    importer.kill().await;
    Ok(())
}

pub async fn publications(trial: &Trial<'_>) -> Result<()> {
    let mut owner = Actor::start(trial.daemon).await;
    trial.step(async || owner.attempt(format!("publish job rank {SIZE} 1")).await).await?;
    let buffer = trial.client.lookup(Name::new("job", "rank"), None).await?;
    // It has been rounded up to whole pages.
    trial.holds(&buffer, &pattern(1, buffer.size())).await?;
    trial.step(async || buffer.write(0, pattern(2, buffer.size())).await).await?;
    owner.must("publication-holds 2").await;
    trial.step(async || owner.attempt("withdraw 20000").await).await?;
    owner.kill().await;
    Ok(())
}

pub async fn sets(trial: &Trial<'_>) -> Result<()> {
    let (client, mut importer) = (&trial.client, Actor::start(trial.daemon).await);
    let buffer = trial.buffer(0, &pattern(1, SIZE)).await?;
    let mut draft = client.create_set("model", None).await?;
    draft.add_buffer(&buffer).await?;
    draft.commit(Default::default(), Vec::new()).await?;
    let using = async {
        trial.step(async || importer.attempt(format!("attach {}", buffer.handle())).await).await?;
        importer.must("holds 1").await;
        trial.holds(&client.lookup_set("model", None).await?.buffers[0], &pattern(1, SIZE)).await
    };
    let using = using.await;
    // The set has gone even if its name could not be destroyed.
    if let Err(error) = client.evict_set("model", Eviction::Force).await {
        trial.accept(&error);
    }
    assert!(client.sets(None).await?.is_empty());
    importer.kill().await;
    using
}

pub async fn teams(trial: &Trial<'_>) -> Result<()> {
    let (partner, mut attempt) = (trial.daemon.client().await, 0);
    let join = async || {
        attempt += 1;
        let (name, shape) = (attempt.to_string(), TeamShape { pe_count: 2, heap_bytes: 2 * SIZE });
        let (near, far) = (trial.client.physical_device(0), partner.physical_device(1));
        tokio::try_join!(
            near.join_team(&*name, 0, shape, TIMEOUT),
            far.join_team(&*name, 1, shape, TIMEOUT)
        )
    };
    let (near, far) = trial.step(join).await?;
    let allocate = async || {
        let (one, other) =
            tokio::join!(near.allocate::<u8>(SIZE + 4), far.allocate::<u8>(SIZE + 4));
        assert_eq!(one.as_ref().ok(), other.as_ref().ok(), "the PEs disagree");
        one
    };
    let block = trial.step(allocate).await?;
    let (word, data) = (block.slice(..4).cast::<i32>(), block.slice(4..));
    let (sent, signal) = (pattern(1, SIZE), Signal::set(near.at(1, word), 1));
    let put = async || {
        let _ = (near.stream().acknowledge(), far.stream().acknowledge());
        if !far.test(word, Comparison::Eq, 1).await? {
            near.put(0, data, &sent).await?;
            near.put_signal(1, data, data, signal).await?;
        }
        far.wait_until(word, Comparison::Eq, 1).await?;
        assert_same(&far.get(1, data).await?, &sent, "the put");
        assert_same(&near.get(1, data).await?, &sent, "a get");
        Ok(())
    };
    trial.step(put).await?;
    trial.step(async || tokio::try_join!(near.free(block), far.free(block))).await?;
    tokio::try_join!(near.finalize(), far.finalize()).map(drop)
}

pub async fn host_buffers(trial: &Trial<'_>) -> Result<()> {
    let (device, data) = (trial.client.physical_device(0), pattern(1, SIZE));
    let mut source = trial.step(async || device.allocate_host(SIZE).await).await?;
    source.copy_from_slice(&data);
    let stream = trial.step(async || device.create_stream().await).await?;
    for chip in [0, 1] {
        let buffer = trial.buffer(chip, &[0; LEN]).await?;
        trial.step(async || buffer.write_from(0, &source).await).await?;
        let read = async || {
            stream.acknowledge();
            let filled = stream.read_into(&buffer, device.allocate_host(SIZE).await?).await?;
            stream.synchronize().await.and(filled.await)
        };
        assert_same(&trial.step(read).await?, &data, chip);
    }
    Ok(())
}

/// From this size on, the client stages through a host buffer and a stream of its own.
pub async fn large_transfers(trial: &Trial<'_>) -> Result<()> {
    let data = pattern(1, 16 * MIB);
    trial.holds(&trial.buffer(0, &data).await?, &data).await
}

pub async fn opening_and_closing(trial: &Trial<'_>) -> Result<()> {
    let (client, device) = (&trial.client, trial.client.physical_device(0));
    let (doomed, safe) = (trial.buffer(0, &[1; 64]).await?, trial.buffer(1, &[2; 64]).await?);
    trial.step(async || client.copy(&[Transfer::new(&safe, &doomed, 64)]).await).await?;
    trial.step(async || device.memory(MemoryKind::Hbm).await).await?;
    trial.step(async || device.reset(true).await).await?;
    expecting("DEVICE_RESET", doomed.fill(0, 1, 0).await)?;

    let fresh = trial.buffer(0, &[3; 64]).await?;
    trial.step(async || client.copy(&[Transfer::new(&fresh, &safe, 64)]).await).await?;
    trial.holds(&fresh, &[1; 64]).await
}
