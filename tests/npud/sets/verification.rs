//! Hashes, and finding a write.

use npud_client::{ErrorKind, Tensor};
use rustix::process::Signal;

use super::*;

fn bytes_at(name: &str, offset_bytes: u64, size_bytes: u64) -> Tensor {
    let (name, dtype) = (name.to_owned(), "U8".to_owned());
    Tensor { name, dtype, offset_bytes, size_bytes, shape: vec![size_bytes], ..Tensor::default() }
}

#[tokio::test]
async fn a_one_byte_write_is_found_in_each_tensor_that_has_the_byte() {
    const SIZE: u64 = 5 << 20;
    with_and_without_keepers(Setup::default().expecting_warnings(), async |daemon| {
        let (client, data) = (daemon.client().await, pattern(1, SIZE));
        let mut draft = client.create_set("model", None).await.unwrap();
        let buffer = client.physical_device(0).allocate_shareable(SIZE).await.unwrap();
        buffer.write(0, data.clone()).await.unwrap();
        draft.add_buffer(&buffer).await.unwrap();
        let places = [
            ("first", 0, 9),
            ("empty", 4, 0),
            ("large", 512, SIZE - 512),
            ("part", 600, 2),
            ("tied", 0, 9),
        ];
        draft
            .add_tensors(places.map(|(name, start, size)| bytes_at(name, start, size)))
            .await
            .unwrap();
        draft.commit(Default::default(), vec![]).await.unwrap();
        let hashes = client.lookup_set("model", None).await.unwrap().manifest_and_hashes().await;
        let index = |it| usize::try_from(it).unwrap();
        let expected =
            places.map(|(_, start, size)| crc32fast::hash(&data[index(start)..][..index(size)]));
        assert_eq!(hashes.unwrap().1, expected);
        let cases: [(u64, &[&str]); 4] =
            [(8, &["first", "tied"]), (9, &[]), (601, &["large", "part"]), (SIZE - 1, &["large"])];
        for (offset, changed) in cases {
            buffer.write(offset, vec![data[index(offset)] ^ 1]).await.unwrap();
            assert_eq!(client.verify_set("model").await.unwrap().changed_names, changed);
            buffer.write(offset, vec![data[index(offset)]]).await.unwrap();
        }
    })
    .await;
}

#[tokio::test]
async fn a_mark_needs_consent_until_a_clean_run_an_acceptance_or_a_replacement() {
    let mut daemon = Setup::default().with_keepers().expecting_warnings().start().await;
    commit_version(&daemon.client().await, "model", &[0], 1).await.unwrap();
    let (mut writer, attach) =
        (reader_of(&daemon, "model").await, format!("map-set model {}", own_uid()));
    says(&daemon.output(&["verify", "model"]).await, &["1 tensor, and no change"]);
    writer.must("put 2").await;
    let run = daemon.cli(&["verify", "model"]).await;
    assert_eq!((run.status.code(), &run.stdout[..]), (Some(1), &b"Changed: part 0\n"[..]));
    daemon.restart(Signal::KILL).await;
    says(&daemon.output(&["ls"]).await, &["1 (1 changed)"]);
    let mut reader = Actor::start(&daemon).await;
    assert_eq!(reader.ask(&attach).await, "SET_CHANGED");
    says(&reader.ask("why").await, &["part 0", "npud verify --accept"]);
    for order in ["map-changed-set model", "holds 2", "put 1", "detach"] {
        reader.must(order).await;
    }
    daemon.output(&["verify", "model"]).await;
    reader.must(&attach).await;
    reader.must("detach").await;

    writer.must("put 3").await;
    assert_eq!(
        listing(&daemon, &["verify", "model", "--accept"]).await["changed_names"][0],
        "part 0"
    );
    daemon.restart(Signal::KILL).await;
    let client = daemon.client().await;
    assert_eq!(client.verify_set("model").await.unwrap().changed_count, 0);

    // The write is found in host memory too, and the mark returns to the chip with the set.
    writer.must("put 4").await;
    writer.kill().await;
    within(TIMEOUT, "the parking", async || client.park_set("model").await.is_ok()).await;
    assert_eq!(client.verify_set("model").await.unwrap().summary.changed_tensors, 1);
    reader.must("reconnect").await;
    assert_eq!(reader.ask(&attach).await, "SET_CHANGED");
    assert!(commit_version(&client, "model", &[0], 1).await.unwrap());
    reader.must(&attach).await;
    reader.kill().await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_creators_hashes_must_cover_all_tensors_and_reveal_a_bad_upload() {
    let daemon = Setup::default().expecting_warnings().start().await;
    let client = daemon.client().await;
    let good = crc32fast::hash(&pattern(1, 100));
    for hashes in [&[good][..], &[good, !good]] {
        let draft = client.create_set("model", Some(TIMEOUT)).await.unwrap();
        let mut draft = fill_draft(&client, draft, &[0, 1], 1, 100).await.unwrap();
        refusal(draft.add_hashes(&[0; 3]).await, ErrorKind::InvalidArgument, "INVALID_FIELD");
        draft.add_hashes(hashes).await.unwrap();
        assert_eq!(draft.commit(Default::default(), vec![]).await.is_ok(), hashes.len() == 2);
    }
    assert_eq!(client.verify_set("model").await.unwrap().changed_names, ["part 1"]);
    daemon.stop().await;
}
