//! Compiles the API with protox, so that no `protoc` is needed.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;
use prost_build::{Service, ServiceGenerator};
use tonic_prost_build::configure;

/// The daemon frames these calls itself (`src/framing.rs`), so only client code is generated.
const FRAMED_BY_THE_DAEMON: [&str; 2] = ["Upload", "Download"];

struct Services;

impl ServiceGenerator for Services {
    fn generate(&mut self, mut service: Service, output: &mut String) {
        configure().build_server(false).service_generator().generate(service.clone(), output);
        service.methods.retain(|method| !FRAMED_BY_THE_DAEMON.contains(&&*method.proto_name));
        configure().build_client(false).service_generator().generate(service, output);
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=npud");
    let mut files = Vec::new();
    for entry in fs::read_dir("npud/v1")? {
        files.push(entry?.path());
    }
    files.retain(|path| path.extension().is_some_and(|ending| ending == "proto"));
    files.sort();
    let descriptors = protox::compile(files, ["."])?;
    let output = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(output.join("descriptors.bin"), descriptors.encode_to_vec())?;
    prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .boxed(".npud.v1.LaunchRequest.attributes")
        .service_generator(Box::new(Services))
        .compile_fds(descriptors)?;
    Ok(())
}
