//! How the subcommand starts a program, and what it refuses.

use super::{Program, Transport};
use crate::support::{Setup, TlsServer};

#[tokio::test]
async fn dlopen_gets_the_library_by_any_path_and_the_program_gives_the_exit_status() {
    let program = Program::build("opening.c").await;
    let daemon = Setup::default().env("NPUD_SIM_DEVICES", 3).start().await;
    let mut command = program.on_socket(&daemon);
    command.args(["libascendcl.so", "libruntime.so", "/absent/libacl_rt.so"]);
    let output = command.arg(program.path("cann/libascendcl.so")).output().await.unwrap();
    assert_eq!((output.status.code(), output.stdout), (Some(7), b"0 3\n".repeat(4)));

    let mut command = program.on_socket(&daemon);
    let output =
        command.arg("libascendcl.so").env("ASCEND_RT_VISIBLE_DEVICES", "1,2").output().await;
    assert_eq!(output.unwrap().stdout, b"0 2\n");
    let output = command.env("ASCEND_RT_VISIBLE_DEVICES", "9").output().await.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("=\"9\" names no chip"), "{output:?}");

    for (name, status) in [("./absent", 127), ("./log", 126)] {
        let output = daemon.cli(&["exec", name]).await;
        assert_eq!(output.status.code(), Some(status));
        assert!(String::from_utf8_lossy(&output.stderr).contains(name), "{output:?}");
    }
    daemon.stop().await;
}

#[tokio::test]
async fn it_needs_the_launch_right() {
    let server = TlsServer::start("[[rights]]\nothers = true\nallow = ['use']").await;
    let program = Program::build("opening.c").await;
    let output = program.through(&server, Transport::Tls).output().await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("`launch` right"), "{output:?}");
    server.daemon.stop().await;
}
