//! The tests that need root, namespaces or a recent kernel.
//!
//! Rust's own test harness cannot decide at run time to ignore a test, so this binary has its own
//! runner. `#[test]` has no effect here: list each test in `main`.

mod runner;
#[allow(dead_code, unused_imports, reason = "these tests use only a part of it")]
#[path = "../npud/support/mod.rs"]
mod support;
mod users;

mod access {
    pub mod leases;
    pub mod openssl_files;
    pub mod quotas;
    pub mod tenants;
}
mod devices {
    pub mod host_buffers;
}
mod keepers {
    pub mod crashes;
    pub mod users;
}
mod operating {
    pub mod names;
    pub mod seeing;
    pub mod service;
    pub mod serving;
}
mod sharing {
    pub mod attaching;
    pub mod grants;
    pub mod restarts;
    pub mod sets;
}

use std::process::{Command, ExitCode};

use runner::Requirement;

const ROOT: Requirement = Requirement {
    what: "root, to act as other users",
    is_met: || rustix::process::geteuid().is_root(),
};

const NAMESPACES: Requirement = Requirement {
    what: "`unshare` and the right to create pid and mount namespaces",
    is_met: || {
        let probe = Command::new("unshare").args(["-pf", "--mount-proc", "true"]).output();
        probe.is_ok_and(|output| output.status.success())
    },
};

const HOST_REGISTER: Requirement = Requirement {
    what: "Linux 5.11 or later, for aclrtHostRegister",
    is_met: || {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let numbers = release.split(|c: char| !c.is_ascii_digit()).take(2);
        numbers.map(|number| number.parse::<u32>().unwrap()).ge([5, 11])
    },
};

const OPENSSL: Requirement = Requirement {
    what: "`openssl`, version 3 or later",
    is_met: || {
        let version = Command::new("openssl").arg("version").output();
        version.is_ok_and(|output| {
            matches!(output.stdout.strip_prefix(b"OpenSSL "), Some([b'3'..=b'9', ..]))
        })
    },
};

fn block_on(future: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future);
}

/// Makes a trial of each function. The function's path is the test's name.
macro_rules! trials {
    ($($needs:tt $test:path,)*) => {
        vec![$(runner::trial(stringify!($test), &$needs, || block_on($test()))),*]
    };
}

fn main() -> ExitCode {
    if support::actor_process::is_actor() {
        block_on(support::actor_process::serve_orders());
        return ExitCode::SUCCESS;
    }
    runner::run(trials! {
        [ROOT] access::leases::a_lease_serves_only_the_identity_that_made_it,
        [NAMESPACES] access::leases::root_in_a_container_may_not_load_kernels_by_default,
        [OPENSSL] access::openssl_files::the_check_and_a_client_name_an_unusable_file_with_its_cause_and_fix,
        [OPENSSL] access::openssl_files::a_certificate_that_the_other_end_refuses_is_explained,
        [OPENSSL] access::openssl_files::each_usual_kind_of_key_works,
        [ROOT] access::quotas::rings_and_host_buffers_count_as_pinned_memory_and_not_as_connections,
        [ROOT] access::quotas::by_default_a_user_who_leaks_connections_leaves_room_for_an_admin,
        [ROOT] access::tenants::every_rpc_refuses_a_local_user_without_its_right,
        [ROOT] access::tenants::rights_go_by_uid_or_group_and_by_chip,
        [NAMESPACES] access::tenants::root_in_another_container_is_no_admin_whatever_the_rules_say,
        [ROOT] access::tenants::a_reload_reaches_an_open_ring_and_a_bad_file_changes_nothing,
        [ROOT] access::tenants::one_local_user_cannot_read_free_attach_list_or_trace_anothers,
        [ROOT] access::tenants::a_refused_detach_of_anothers_attachment_is_audited,
        [HOST_REGISTER] devices::host_buffers::a_registered_buffer_is_copied_with_no_staging,
        [ROOT] keepers::crashes::a_daemon_that_is_killed_at_any_step_leaves_a_set_whole_or_not_at_all,
        [] keepers::crashes::a_kill_at_any_step_of_replacing_parking_or_restoring_leaves_one_whole_version,
        [ROOT] keepers::users::another_user_cannot_use_a_keepers_socket,
        [ROOT, NAMESPACES] keepers::users::owners_and_grants_are_the_same_after_a_restart,
        [ROOT] operating::names::text_has_names_and_json_has_both_numbers_and_names,
        [ROOT] operating::names::permission_denied_names_the_group_of_the_socket_or_of_its_folder,
        [NAMESPACES] operating::seeing::a_container_is_listed_and_cannot_kill_the_lease_of_another,
        [ROOT] operating::service::a_deleted_account_gains_nothing_and_the_others_are_served,
        [ROOT] operating::service::the_check_reads_the_files_as_the_services_user,
        [ROOT] operating::service::another_user_attaches_simulated_memory_whatever_the_umask,
        [ROOT] operating::service::instances_of_two_users_share_the_locks_and_each_can_reload_itself,
        [NAMESPACES] operating::serving::the_demo_passes_in_a_container,
        [NAMESPACES] sharing::attaching::two_processes_that_are_each_pid_1_are_told_apart,
        [NAMESPACES] sharing::attaching::a_daemon_in_a_container_refuses_to_guess_a_tgid,
        [ROOT] sharing::grants::users_and_groups_are_granted_by_their_credentials,
        [ROOT, NAMESPACES] sharing::grants::a_grant_to_root_or_its_group_leaves_out_containers,
        [ROOT] sharing::restarts::a_reader_hears_of_a_revoke_even_if_it_missed_the_daemon_that_revoked,
        [ROOT] sharing::restarts::a_reader_that_gets_no_lease_still_hears_and_detaches,
        [NAMESPACES] sharing::restarts::a_reader_in_a_container_notices_the_end_of_its_keeper_with_no_daemon,
        [ROOT] sharing::sets::grants_cover_each_version_and_let_a_user_restore_under_the_owners_quota,
        [ROOT] sharing::sets::a_replacement_that_fails_gives_no_grant_for_the_old_version,
        [ROOT] sharing::sets::a_restore_hides_the_owners_usage_from_a_grantee_and_is_audited_for_an_admin,
        [ROOT] sharing::sets::a_set_is_its_users_own_until_it_is_granted,
        [ROOT, NAMESPACES] sharing::sets::root_in_a_container_is_not_the_hosts_root_but_keeps_its_sets_across_containers,
    })
}
