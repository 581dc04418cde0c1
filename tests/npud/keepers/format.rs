//! The keeper's protocol and records are a stored format, because an upgrade leaves keepers running.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use npud_client::{Eviction, Name};
use npud_keeper::protocol::*;
use npud_keeper::{receive, send};
use npud_proto::v1 as pb;
use pb::share_service_client::ShareServiceClient;
use prost::Message;
use rustix::process::Signal;

use crate::support::actor_process::sample_tensors;
use crate::support::*;

const VALID_ATTACHMENT: u64 = 1_798_704_477_242_978_815;
const REVOKED_ATTACHMENT: u64 = 1_798_704_477_242_978_814;

fn frozen_answers(chip: u32) -> Vec<Vec<u8>> {
    let lines =
        include_str!("version-1.txt").lines().filter(|it| it.starts_with(&chip.to_string()));
    lines.map(|line| hex::decode(line.rsplit(' ').next().unwrap()).unwrap()).collect()
}

type Requests = Arc<Mutex<Vec<Request>>>;

/// Plays a keeper with these answers to `Hello` and `List`. Every other request succeeds.
fn play_keeper(daemon: &Daemon, chip: u32, answers: Vec<Vec<u8>>) -> Requests {
    let (files, requests) = (daemon.keeper_files(chip), Requests::default());
    let (lock, listener, seen) =
        (files.lock_as_keeper().unwrap(), files.bind().unwrap(), requests.clone());
    let converse = move |socket: &UnixStream| -> io::Result<()> {
        let send_frozen = |bytes: &Vec<u8>| {
            { socket }.write_all(
                &[&u32::try_from(bytes.len()).unwrap().to_le_bytes()[..], bytes].concat(),
            )
        };
        assert_eq!(receive::<Hello>(socket)?.0.version, 1);
        send_frozen(&answers[0])?;
        loop {
            let request = receive::<Request>(socket)?.0;
            match request.action {
                Some(Action::List(())) => answers[1..].iter().try_for_each(send_frozen)?,
                _ => seen.lock().unwrap().push(request),
            }
            send(socket, &Reply::default(), None)?;
        }
    };
    thread::spawn(move || {
        let _lock = lock;
        listener.incoming().for_each(|socket| drop(converse(&socket.unwrap())));
    });
    requests
}

/// Returns a daemon that has stopped, and what the keepers of its successor are asked.
async fn with_frozen_keepers(change: impl FnOnce(&mut Vec<Vec<u8>>)) -> (Daemon, [Requests; 2]) {
    let mut daemon = Daemon::with_keepers().await;
    daemon.end(Signal::TERM).await;
    let mut changed = frozen_answers(1);
    change(&mut changed);
    let requests = [play_keeper(&daemon, 0, frozen_answers(0)), play_keeper(&daemon, 1, changed)];
    (daemon, requests)
}

#[tokio::test]
async fn the_daemon_takes_over_the_records_of_version_1() {
    let older = Welcome { release: "0.0.9".into(), ..Welcome::default() };
    let (mut daemon, requests) =
        with_frozen_keepers(|it| it[0].extend(older.encode_to_vec())).await;
    daemon.start_again().await;
    let (client, name) = (daemon.client().await, Name::from("model").of_user(0));
    let set = client.lookup_set(name.clone(), None).await.unwrap();
    assert_eq!(set.manifest().await.unwrap(), sample_tensors());
    assert_eq!((&set.summary.devices[..], set.summary.size_bytes), (&[0, 1][..], 2 * 420_864));
    assert_eq!((set.summary.importers, &*set.metadata["step"]), (2, "7"));
    says(&daemon.output(&["doctor"]).await, &["warn", "keeper of device 1 runs version 0.0.9"]);
    // The attachments and the grants are those of root.
    if own_uid() == 0 {
        let mut shares = ShareServiceClient::new(daemon.channel().await);
        for (attachment, reason) in
            [(VALID_ATTACHMENT, None), (REVOKED_ATTACHMENT, Some("REVOKED"))]
        {
            let checked = shares.check_attachment(pb::CheckAttachmentRequest { attachment }).await;
            assert_eq!(checked.unwrap().into_inner().loss.map(|it| it.reason).as_deref(), reason);
        }
        for (uid, gids, count) in [("60001", "1", "1"), ("60002", "7000", "1"), ("60002", "1", "0")]
        {
            let mut actor =
                Actor::start_with(&daemon, &[], &[("ACTOR_UID", uid), ("ACTOR_GIDS", gids)]).await;
            assert_eq!(actor.ask("count-sets").await, count);
        }
    }
    let is_free = |it: &Request| matches!(it.action, Some(Action::Free(_)));
    let frees =
        || requests.each_ref().map(|it| it.lock().unwrap().iter().filter(|it| is_free(it)).count());
    assert_eq!(frees(), [0, 0]);
    client.evict_set(name, Eviction::Force).await.unwrap();
    within(TIMEOUT, "the frees", async || frees() == [1, 1]).await;
    daemon.kill().await;
}

#[tokio::test]
async fn an_unknown_protocol_or_record_is_refused_by_name_and_nothing_is_destroyed() {
    let block = Reply::decode(&frozen_answers(1)[1][..]).unwrap().block.unwrap();
    let record = |block, key: &str, value: &'static [u8]| {
        let record =
            Some(Record { block, key: key.into(), value: Some(value.into()), has_file: false });
        (None, Some(Reply { record, ..Reply::default() }))
    };
    let newer_block = Some(Block { label: vec![3].into(), ..block.clone() });
    let cases = [
        ((Some(Welcome { version: 2, ..Welcome::default() }), None), "speaks protocol version 2"),
        (record(block.id, "grants", &[2]), "\"grants\" has version 2"),
        (record(block.id, "grants", &[1, 0xFF]), "\"grants\" is damaged"),
        (
            record(block.id, "parked/1", &[1]),
            "\"parked/1\" is of a kind that this npud does not know",
        ),
        (
            record(block.id, "grants", &[1, 0x0A, 2, 0x10, 9]),
            "has a kind of grant that this npud does not know",
        ),
        (record(0, "set", &[1]), "\"set\" is of a kind that this npud does not know"),
        ((None, Some(Reply { block: newer_block, ..Reply::default() })), "has version 3"),
    ];
    for ((welcome, reply), words) in cases {
        let change = |answers: &mut Vec<Vec<u8>>| {
            answers[0].extend(welcome.iter().flat_map(Message::encode_to_vec));
            answers.extend(reply.iter().map(Message::encode_to_vec));
        };
        let (mut daemon, requests) = with_frozen_keepers(change).await;
        says(&daemon.try_start_again().await.unwrap_err(), &["keeper of device 1", words]);
        assert!(requests.iter().all(|it| it.lock().unwrap().is_empty()), "{words}");
    }
}

#[test]
fn the_requests_of_version_1_keep_their_bytes() {
    let new = Block { size: 2, label: vec![3].into(), ..Block::default() };
    let actions = [
        (Action::Write(()), "1200"),
        (Action::List(()), "1a00"),
        (Action::Allocate(new), "220510022a0103"),
        (Action::Zero(7), "2807"),
        (Action::Name(Block { id: 7, name_generation: 2, ..Block::default() }), "320408073802"),
        (
            Action::Whitelist(Whitelist { block: 7, bare_tgid: 8, sdid: Some(9) }),
            "3a06080710081809",
        ),
        (Action::DestroyName(7), "4007"),
        (Action::Free(7), "4807"),
        (Action::Probe(()), "5200"),
        (Action::Close(()), "5a00"),
    ];
    for (action, bytes) in actions {
        assert_eq!(
            hex::encode(Request { changes: vec![], action: Some(action) }.encode_to_vec()),
            bytes
        );
    }
    let changes =
        vec![Record { block: 7, key: "k".into(), value: Some(vec![1].into()), has_file: true }];
    assert_eq!(
        hex::encode(Request { changes, action: None }.encode_to_vec()),
        "0a0a080712016b1a01012001"
    );
    assert_eq!(Hello { version: VERSION }.encode_to_vec(), [8, 1]);
    let failure =
        Reply::decode(&hex::decode("0a080a016d1201661805").unwrap()[..]).unwrap().failure.unwrap();
    assert_eq!((&*failure.message, &*failure.cann_function, failure.cann_code), ("m", "f", 5));
}

#[tokio::test]
async fn a_keeper_refuses_what_it_does_not_know_and_keeps_a_records_file() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0]).await.unwrap();
    daemon.end(Signal::TERM).await;
    let greet = |version| {
        let socket = UnixStream::connect(daemon.keeper_files(0).socket()).unwrap();
        send(&socket, &Hello { version }, None).unwrap();
        (receive::<Welcome>(&socket).unwrap().0, socket)
    };
    says(&greet(2).0.refusal, &["protocol version 1, and not version 2"]);
    let (socket, path) = (greet(1).1, daemon.path("parked"));
    fs::write(&path, "weights").unwrap();
    let file = fs::File::open(path).unwrap();
    let ask = |value: Option<&'static [u8]>, action| {
        let change =
            Record { block: 0, key: "parked".into(), value: value.map(Into::into), has_file: true };
        send(
            &socket,
            &Request { changes: vec![change], action },
            Some(std::os::fd::AsFd::as_fd(&file)),
        )
        .unwrap();
        receive::<Reply>(&socket).unwrap()
    };
    says(&ask(Some(b"1"), None).0.failure.unwrap().message, &["no such action"]);
    says(&ask(None, Some(Action::Free(5))).0.failure.unwrap().message, &["no block 5"]);
    assert!(ask(Some(b"1"), Some(Action::List(()))).0.block.is_some());
    let records = std::iter::from_fn(|| {
        Some(receive::<Reply>(&socket).unwrap()).filter(|it| it.0.record.is_some())
    });
    let files: Vec<_> =
        records.filter_map(|(_, file)| io::read_to_string(fs::File::from(file?)).ok()).collect();
    assert_eq!(files, ["weights"]);
    assert!(ask(None, Some(Action::Write(()))).0.failure.is_none());
    // A frame that is cut short must change nothing.
    (&socket).write_all(&[9, 0, 0, 0, 0x48]).unwrap();
    drop(socket);
    daemon.start_again().await;
    assert_weights(&daemon.client().await, "model", &[0]).await;
    daemon.stop().await;
}
