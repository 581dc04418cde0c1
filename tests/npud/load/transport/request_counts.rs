//! A request does not expand before it is refused.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::codegen::http::uri::PathAndQuery;

use super::*;
use crate::support::raw_ring::RawRing;

/// As many empty entries as fit in a request.
const MANY: usize = 2_000_000;
const GROWTH_MIB: u64 = 32;

fn field(number: u32, contents: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut bytes);
    encode_varint(contents.len() as u64, &mut bytes);
    [&bytes[..], contents].concat()
}

fn empty_entries(number: u32, count: usize) -> Vec<u8> {
    field(number, &[]).repeat(count)
}

/// A message that is encoded already.
#[derive(Default)]
struct Encoded(Bytes);

impl Message for Encoded {
    fn encode_raw(&self, output: &mut impl bytes::BufMut) {
        output.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        number: u32,
        kind: WireType,
        input: &mut impl bytes::Buf,
        context: prost::encoding::DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        prost::encoding::skip_field(kind, number, input, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {}
}

impl npud_ring::Frame for Encoded {
    fn encode(&self, output: &mut bytes::BytesMut) -> u8 {
        output.extend_from_slice(&self.0);
        1
    }

    fn decode(_: u8, mut body: impl bytes::Buf) -> Result<Self, npud_ring::Corrupt> {
        Ok(Self(body.copy_to_bytes(body.remaining())))
    }
}

/// Returns the last message of the reply.
async fn send<Reply: Message + Default + 'static>(
    tenant: &Tenant,
    method: &str,
    request: Vec<u8>,
    is_last: impl Fn(&Reply) -> bool,
) -> Result<Reply, tonic::Status> {
    let mut client = tonic::client::Grpc::new(tenant.channel.clone());
    client.ready().await.unwrap();
    let path = PathAndQuery::try_from(format!("/npud.v1.{method}")).unwrap();
    let (request, codec) =
        (under(tenant.lease, Encoded(request.into())), tonic_prost::ProstCodec::new());
    let mut replies = client.server_streaming(request, path, codec).await?.into_inner();
    loop {
        if let Some(reply) = Some(replies.message().await?.unwrap()).filter(&is_last) {
            return Ok(reply);
        }
    }
}

#[tokio::test]
async fn each_list_of_a_request_is_counted_before_it_is_decoded() {
    let daemon = Daemon::start().await;
    let tenant = Tenant::new(daemon.channel().await, 64).await;
    let mut sets = pb::set_service_client::SetServiceClient::new(tenant.channel.clone());
    let create = pb::CreateSetRequest { name: Some("set".into()), wait: None };
    let set = sets.create_set(under(tenant.lease, create)).await.unwrap().into_inner().set;
    let of_set = |rest: Vec<u8>| [pb::DiscardSetRequest { set }.encode_to_vec(), rest].concat();
    let packed = |number| field(number, &vec![1; MANY]);
    let entry = |index: usize| field(2, &field(1, format!("{index:06}").as_bytes()));
    let before = peak_mib(&daemon);
    for (method, request, value, limit) in [
        ("MemoryService/Copy", empty_entries(1, MANY), MANY, 65_536),
        ("SignalService/WaitMany", empty_entries(1, MANY), MANY, 4096),
        ("KernelService/Launch", empty_entries(3, MANY), MANY, 4096),
        ("StreamService/Submit", empty_entries(3, MANY), MANY, 8192),
        ("TraceService/Subscribe", packed(3), MANY, 64),
        ("SetService/ExtendSet", of_set(empty_entries(3, MANY)), MANY, 1 << 20),
        ("SetService/ExtendSet", of_set(field(3, &packed(6))), MANY, 32),
        ("SetService/CommitSet", (0..400_000).flat_map(entry).collect(), 5_600_000, 1 << 20),
    ] {
        let stream = match method {
            "StreamService/Submit" => tenant.stream().await,
            _ => 0,
        };
        let request = [pb::DestroyStreamRequest { stream }.encode_to_vec(), request].concat();
        let error = over_limit(send::<()>(&tenant, method, request, |()| true).await);
        says(&error, &[&format!("{value} is over the limit of {limit} ")]);
        assert!(peak_mib(&daemon) < before + GROWTH_MIB, "{method}");
    }
    let within_count = of_set(empty_entries(3, 1 << 20));
    let error = send::<()>(&tenant, "SetService/ExtendSet", within_count, |()| true).await;
    says(error.unwrap_err().message(), &["`name`"]);
    assert!(peak_mib(&daemon) < before + GROWTH_MIB);
    daemon.stop().await;
}

#[tokio::test]
async fn a_command_with_too_many_entries_fails_its_stream_in_its_turn() {
    let daemon = Daemon::start().await;
    let tenant = Tenant::new(daemon.channel().await, 64).await;
    let good = pb::Command { kind: Some(tenant.signal()), external_id: 0 }.encode_to_vec();
    let (flood, before) = (field(3, &empty_entries(1, MANY)), peak_mib(&daemon));
    let check = |report: pb::SubmitResponse, phrase: &str| {
        let failure = report.failure.unwrap();
        assert_eq!((failure.completed_through, failure.command), (1, 2));
        says(&failure.error.unwrap().message, &[phrase]);
        assert!(peak_mib(&daemon) < before + GROWTH_MIB);
    };
    let over = "2000000 is over the limit of 65536";
    let each_within_its_count = field(3, &field(3, &empty_entries(1, 240))).repeat(8191);
    for (rest, phrase) in [(field(3, &flood), over), (each_within_its_count, "`dst`")] {
        let head = pb::SubmitRequest { stream: tenant.stream().await, ..Default::default() };
        let batch = [head.encode_to_vec(), field(3, &good), rest].concat();
        let has_failed = |report: &pb::SubmitResponse| report.failure.is_some();
        check(send(&tenant, "StreamService/Submit", batch, has_failed).await.unwrap(), phrase);
    }
    let mut ring = RawRing::open(&daemon, tenant.lease, tenant.stream().await).await;
    [good, flood].into_iter().for_each(|it| ring.channel.send(&Encoded(it.into())).unwrap());
    loop {
        let report = ring.report().await;
        if report.failure.is_some() {
            break check(report, over);
        }
    }
    daemon.stop().await;
}
