//! The rules of a device queue, on a paused clock.

use tokio::time::advance;

use super::*;
use crate::device::{Buffer, Host, Place};
use crate::test_support::{self as support, NEVER, eventually};

const SECOND: Duration = Duration::from_secs(1);
const MIB: usize = 1 << 20;

async fn queue(host: &Host) -> Box<DeviceQueue> {
    let stream = PooledStream::take(support::open(host).await, Default::default(), vec![]);
    DeviceQueue::new(stream.await.unwrap()).with(Needs::Staging).await.unwrap()
}

fn launch_job(queue: &mut DeviceQueue, launch: &Launch) {
    assert!(queue.launch(launch, 0, &Patches::default()).unwrap());
    queue.end_job(false);
}

fn next_completed(queue: &mut DeviceQueue) -> (usize, Option<Bytes>) {
    eventually(|| match queue.poll(Instant::now()).unwrap() {
        Polled::Running => None,
        Polled::Completed { jobs, data } => Some((jobs, data)),
        Polled::TimedOut { error, .. } => panic!("{error}"),
    })
}

fn timed_out(queue: &mut DeviceQueue) -> Option<(usize, String)> {
    match queue.poll(Instant::now()).unwrap() {
        Polled::TimedOut { jobs, error } => Some((jobs, error.to_string())),
        _ => None,
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_counts_from_when_the_kernel_reaches_the_head() {
    let host = support::host();
    let (nop, hang) =
        (support::launch(&host, "nop", NEVER).await, support::launch(&host, "hang", SECOND).await);
    let mut queue = queue(&host).await;
    launch_job(&mut queue, &nop);
    launch_job(&mut queue, &hang);
    advance(10 * SECOND).await;
    assert_eq!(next_completed(&mut queue).0, 1);
    advance(SECOND).await;
    assert_eq!(timed_out(&mut queue), None);
    advance(Duration::from_millis(1)).await;
    assert_eq!(timed_out(&mut queue), Some((1, "the kernel was still running after 1s".into())));
    queue.discard(hang).await;
}

#[tokio::test(start_paused = true)]
async fn kernels_that_share_a_segment_get_the_sum_of_their_timeouts() {
    let host = support::host();
    let (hang, mut queue) = (support::launch(&host, "hang", SECOND).await, queue(&host).await);
    queue.is_in_burst = true;
    (0..3).for_each(|_| launch_job(&mut queue, &hang));
    advance(3 * SECOND).await;
    assert_eq!(timed_out(&mut queue), None);
    advance(SECOND).await;
    let (jobs, message) = timed_out(&mut queue).unwrap();
    assert_eq!(jobs, 3);
    assert!(message.starts_with("one of 3 kernels was still running after 3s"), "{message}");
    queue.discard(hang).await;
}

#[tokio::test(start_paused = true)]
async fn the_first_jobs_are_reported_one_by_one_and_an_awaited_job_ends_its_segment() {
    let host = support::host();
    let (nop, mut queue) = (support::launch(&host, "nop", NEVER).await, queue(&host).await);
    for job in 1..=10 {
        assert!(queue.launch(&nop, 0, &Patches::default()).unwrap());
        queue.end_job(job == 7);
    }
    let reports: Vec<_> = (0..5).map(|_| next_completed(&mut queue).0).collect();
    assert_eq!(reports, [1, 1, 1, 4, 3]);
    assert!(queue.is_idle());
}

#[tokio::test(start_paused = true)]
async fn a_queue_is_full_long_before_queuing_would_block() {
    let host = support::host();
    let (hang, mut queue) = (support::launch(&host, "hang", NEVER).await, queue(&host).await);
    let queued =
        std::iter::from_fn(|| queue.has_room(false).then(|| launch_job(&mut queue, &hang))).count();
    // Each segment's marker is a task too.
    assert_eq!(queued + queue.segments.len() - 1, Stream::MOST_TASKS);
    queue.discard(hang).await;
}

#[tokio::test(start_paused = true)]
async fn staging_memory_is_reused_only_after_its_segment_has_been_reported() {
    let host = support::host();
    let buffer =
        Buffer::allocate(support::open(&host).await, None, 2 * MIB as u64, false).await.unwrap();
    let (place, mut queue) = (Place { buffer, offset: 0 }, queue(&host).await);
    let pin = place.buffer.pin().unwrap();
    let range = place.range(&pin, 0, 2 * MIB as u64).unwrap();
    let upload = |queue: &mut DeviceQueue, byte| {
        queue.upload(range, 2 * MIB, |staging, at| staging.write(at, &vec![byte; 2 * MIB])).unwrap()
    };
    assert!(upload(&mut queue, 1));
    assert!(queue.download(range, 2 * MIB, Readback::Output).unwrap());
    assert!(!upload(&mut queue, 2));
    assert_eq!(next_completed(&mut queue).1, None);
    assert!(upload(&mut queue, 2));
    assert!(next_completed(&mut queue).1.unwrap() == vec![1; 2 * MIB]);
    next_completed(&mut queue);
    assert_eq!(place.read_word(&Default::default()).unwrap(), 0x0202_0202);
}
