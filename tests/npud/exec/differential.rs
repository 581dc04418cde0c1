//! The same random calls, directly on the simulator and through the daemon.

use std::collections::BTreeSet;

use super::{LOCAL_AND_REMOTE, Program, succeed};
use crate::support::{Setup, TlsServer, setting};

const STEPS: &str = "300";

#[tokio::test]
async fn random_calls_give_the_same_codes_and_bytes() {
    let (program, chips) = (Program::build("random.c").await, "4");
    let setup = Setup::default().env("NPUD_SIM_DEVICES", chips).expecting_warnings();
    let server = TlsServer::on_all_transports(setup).await;
    let (first, mut codes) = (setting("NPUD_TEST_SEED").unwrap_or(1), BTreeSet::new());
    for seed in first..first + setting("NPUD_TEST_SEQUENCES").unwrap_or(6_u64) {
        let arguments = [&seed.to_string(), STEPS];
        let (direct, _) =
            succeed(program.directly().args(arguments).env("NPUD_SIM_DEVICES", chips)).await;
        for transport in LOCAL_AND_REMOTE {
            let (through, _) = succeed(program.through(&server, transport).args(arguments)).await;
            for (line, (wanted, got)) in direct.lines().zip(through.lines()).enumerate() {
                assert_eq!(got, wanted, "NPUD_TEST_SEED={seed}, {transport:?}, line {}", line + 1);
            }
            assert_eq!(through.len(), direct.len());
        }
        let code_of = |line: &str| line.rsplit_once(": ")?.1.split_once(',')?.0.parse::<i32>().ok();
        codes.extend(direct.lines().filter_map(code_of));
    }
    let usual =
        [0, 100_000, 107_000, 107_002, 107_003, 107_017, 207_000, 207_001, 507_015, 507_899];
    assert!(usual.iter().all(|code| codes.contains(code)), "the calls gave only {codes:?}");
    server.daemon.stop().await;
}
