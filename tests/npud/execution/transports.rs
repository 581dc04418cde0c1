//! The same commands give the same outcome as unary calls, through `Submit`, and through each ring.

use npud_client::{Buffer, Client, Error, Signal};
use npud_proto::v1::{self as pb, command::Kind, command_result::Value};
use npud_ring::handshake::Resource;
use tokio::task::JoinHandle;
use tonic::transport::Channel;

use crate::support::bare::{self, BoundStream};
use crate::support::*;

/// One stream, and a way to it.
struct Port {
    way: Way,
    channel: Channel,
    lease: u64,
    stream: u64,
}

enum Way {
    Unary(Vec<JoinHandle<Result<Option<Value>, Error>>>),
    Bound(BoundStream),
}

impl Port {
    async fn open(server: &TlsServer, lease: u64, way: &str) -> Self {
        let (daemon, certificate) = (&server.daemon, (way == "tls").then_some("alice"));
        let channel = match way {
            "tcp" => server.plain_channel().await,
            "tls" => server.channel("alice").await,
            _ => daemon.channel().await,
        };
        let stream = bare::create_stream(&channel, lease, 0).await;
        let way = match way {
            "unary" => Way::Unary(Vec::new()),
            "ring" => Way::Bound(BoundStream::by_ring(daemon, lease, stream).await),
            "tcp" | "tls" => {
                let ring = server.ring(certificate, lease, Resource::Ring(stream)).await.unwrap();
                Way::Bound(BoundStream::on(ring.with_credits().await))
            }
            _ => Way::Bound(BoundStream::by_submit(&channel, lease, stream).await),
        };
        Self { way, channel, lease, stream }
    }

    /// Queues them in order, and waits for none.
    async fn send(&mut self, commands: impl IntoIterator<Item = Kind>) {
        for kind in commands {
            match &mut self.way {
                Way::Bound(bound) => bound.send(vec![kind]),
                Way::Unary(calls) => {
                    let call = bare::call(self.channel.clone(), self.lease, self.stream, kind);
                    calls.push(tokio::spawn(call));
                    // Nothing tells a caller that its call has been queued.
                    let _ = tokio::time::timeout(millis(150), async {
                        while !calls.last().unwrap().is_finished() {
                            tokio::time::sleep(millis(1)).await;
                        }
                    })
                    .await;
                }
            }
        }
    }

    /// The results up to the first failure, and its reason.
    async fn finish(&mut self) -> (Vec<Value>, Option<String>) {
        match &mut self.way {
            Way::Bound(bound) => {
                let (results, failure) = bound.finish().await;
                let values = results.into_iter().flat_map(|result| result.value).collect();
                (values, failure.map(|failure| failure.error.unwrap().reason))
            }
            Way::Unary(calls) => {
                let (mut values, mut failure) = (Vec::new(), None);
                for call in calls.drain(..) {
                    match call.await.unwrap() {
                        Ok(_) if failure.is_some() => panic!("a command ran behind a failure"),
                        Ok(value) => values.extend(value),
                        Err(error) => drop(failure.get_or_insert(error.reason().to_owned())),
                    }
                }
                (values, failure)
            }
        }
    }

    async fn acknowledge(&mut self) {
        match &mut self.way {
            Way::Bound(bound) => bound.acknowledge(),
            Way::Unary(_) => drop(bare::acknowledge(&self.channel, self.lease, self.stream).await),
        }
    }
}

/// Builds commands over one buffer: data at 0, a copy of it at 64, and a signal word at 128.
struct Scene {
    client: Client,
    buffer: Buffer,
    kernels: Kernels,
}

impl Scene {
    fn at(&self, offset: u64) -> Option<pb::Address> {
        Some(pb::Address::new(self.buffer.handle(), offset))
    }

    fn write(&self, value: f32) -> Kind {
        Kind::Write(pb::WriteRequest { dst: self.at(0), data: floats(&[value]).into(), stream: 0 })
    }

    fn read(&self, offset: u64) -> Kind {
        Kind::Read(pb::ReadRequest { src: self.at(offset), size_bytes: 4, stream: 0 })
    }

    fn launch(&self, name: &str, addresses: usize, number: u64) -> Kind {
        let address = pb::argument::Value::Address(self.at(0).unwrap());
        let values =
            std::iter::repeat_n(address, addresses).chain([pb::argument::Value::U64(number)]);
        let arguments = values.map(|value| pb::Argument { value: Some(value) }).collect();
        let function = self.kernels.function(name).handle();
        Kind::Launch(pb::LaunchRequest { function, block_dim: 1, arguments, ..Default::default() })
    }

    fn double(&self) -> Kind {
        self.launch("add_f32", 3, 1)
    }

    fn put_and_add(&self) -> Kind {
        let transfers = vec![pb::Transfer {
            dst: self.at(64),
            src: self.at(0),
            size_bytes: 4,
            ..Default::default()
        }];
        let update =
            Some(pb::SignalUpdate { word: self.at(128), op: pb::SignalOp::Add.into(), value: 1 });
        Kind::PutSignal(pb::PutSignalRequest { transfers, update, ..Default::default() })
    }

    fn wait_for(&self, value: i32, timeout: std::time::Duration) -> Kind {
        let (comparison, timeout) = (pb::Comparison::Ge.into(), timeout.try_into().ok());
        Kind::Wait(pb::WaitRequest { word: self.at(128), comparison, value, timeout, stream: 0 })
    }
}

fn data(value: f32) -> Value {
    Value::Data(floats(&[value]).into())
}

async fn on_each_transport(test: impl AsyncFn(&Scene, &mut Port)) {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    for way in ["unary", "submit", "ring", "tcp", "tls"] {
        eprintln!("through {way}");
        let client = match way {
            "tcp" => Client::connect_plain_tcp(server.daemon.tcp_address()).await.unwrap(),
            "tls" => server.client("alice").await,
            _ => server.daemon.client().await,
        };
        let (device, lease) = (client.physical_device(0), client.identity().lease);
        let scene = Scene {
            buffer: device.allocate(256).await.unwrap(),
            kernels: Kernels::load(&device).await,
            client,
        };
        let mut port = Port::open(&server, lease, way).await;
        tokio::time::timeout(TIMEOUT, test(&scene, &mut port)).await.unwrap();
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn commands_run_in_order_behind_a_slow_kernel() {
    on_each_transport(async |scene, port| {
        port.send([
            scene.write(1.0),
            scene.launch("sleep_us", 0, 400_000),
            scene.double(),
            scene.read(0),
        ])
        .await;
        port.send([scene.write(5.0), scene.double(), scene.double(), scene.read(0)]).await;
        assert_eq!(port.finish().await, (vec![data(2.0), data(20.0)], None));
    })
    .await;
}

#[tokio::test]
async fn a_wait_holds_its_stream_and_a_signal_follows_its_data() {
    on_each_transport(async |scene, port| {
        port.send([
            scene.write(3.0),
            scene.wait_for(1, TIMEOUT),
            scene.double(),
            scene.put_and_add(),
        ])
        .await;
        let raised = npud_client::Wait::until(scene.buffer.at(128), pb::Comparison::Ge, 1);
        stays_pending(scene.client.wait(raised)).await;
        assert_eq!(scene.buffer.read(0, 4).await.unwrap(), floats(&[3.0]));
        scene.client.signal(Signal::add(scene.buffer.at(128), 1)).await.unwrap();
        let second = npud_client::Wait::until(scene.buffer.at(128), pb::Comparison::Ge, 2);
        assert_eq!(scene.client.wait(second).await.unwrap(), 2);
        assert_eq!(scene.buffer.read(64, 4).await.unwrap(), floats(&[6.0]));
        assert_eq!(port.finish().await, (vec![Value::Word(1)], None));
    })
    .await;
}

#[tokio::test]
async fn a_failure_drops_what_follows_and_raises_no_signal() {
    on_each_transport(async |scene, port| {
        let failures = [
            (scene.launch("fault", 0, 0), "DEVICE_FAULT"),
            (scene.wait_for(1, millis(1)), "WAIT_TIMEOUT"),
        ];
        for (failing, reason) in failures {
            port.send([
                scene.write(1.0),
                scene.read(0),
                failing,
                scene.write(2.0),
                scene.put_and_add(),
            ])
            .await;
            assert_eq!(port.finish().await, (vec![data(1.0)], Some(reason.to_owned())));
            port.acknowledge().await;
            port.send([scene.double(), scene.read(0), scene.read(128)]).await;
            assert_eq!(port.finish().await, (vec![data(2.0), data(0.0)], None));
        }
    })
    .await;
}

/// Those tests' streams take rings, and their other calls are unary.
#[tokio::test]
async fn the_stream_signal_and_fault_tests_pass_through_submit_too() {
    let mut tests = tokio::process::Command::new(std::env::current_exe().unwrap());
    tests
        .args(["streams::", "signals::", "faults::", "teams::", "recordings::"])
        .env(SUBMIT_ONLY, "1");
    let output = tests.kill_on_drop(true).output().await.unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && !report.contains(" 0 passed"), "{report}");
}
