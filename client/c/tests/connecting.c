// Addresses, and clients on a network. The certificates are in the folder above the test's.

#include <inttypes.h>

#include "harness.h"

static char address[64];

static void listen_on(const char *scheme, const char *flags) {
  char all[256];
  int port = free_port();
  snprintf(address, sizeof address, "%s://127.0.0.1:%d", scheme, port);
  snprintf(all, sizeof all, "%s 127.0.0.1:%d", flags, port);
  start_daemon(all);
}

static void check_user(npud_client *client, const char *user) {
  npud_client_info info = SIZED(npud_client_info);
  OK(npud_client_get_info(client, &info));
  SAME(info.user, user);
  SAME(info.daemon_version, npud_version());
  CHECK(!info.has_keepers);
}

// The remote client makes a set, and a local one can read it only while it has a grant.
static void share_a_set(npud_client *remote, const char *user) {
  check_user(remote, user);
  put_set(remote, "model", NULL, 6);
  npud_set *own, *found;
  FAILS(npud_set_attach(remote, NAME("model"), NULL, &own), NPUD_FAILED_PRECONDITION, "NO_TGID", "");
  OK(npud_set_lookup(remote, NAME("model"), NULL, &own));

  npud_client *local = connect_locally();
  npud_name name = {.name = "model", .owner = user};
  OK(npud_set_grant(own, &(npud_grant){NPUD_LEASE, NPUD_USE, lease_of(local)}));
  OK(npud_set_lookup(local, &name, NULL, &found));
  npud_buffer *buffer;
  FAILS(npud_set_open_buffer(found, 1, &buffer), NPUD_OUT_OF_RANGE, "OUT_OF_BOUNDS", "no buffer 1");
  OK(npud_set_open_buffer(found, 0, &buffer));
  int32_t value;
  OK(npud_buffer_read(buffer, 0, &value, sizeof value));
  CHECK(value == 6);
  OK(npud_set_revoke(own, NPUD_LEASE, lease_of(local)));
  FAILS(npud_buffer_read(buffer, 0, &value, sizeof value), NPUD_NOT_FOUND, "UNKNOWN_HANDLE", "");
  OK(npud_buffer_close(buffer));
  OK(npud_set_close(found));
  OK(npud_client_close(local));

  // The last handle ends the lease, with no grace time.
  char lists_lease[128];
  snprintf(lists_lease, sizeof lists_lease, "npud ps --json | grep -q %" PRIu64, lease_of(remote));
  OK(npud_client_close(remote));
  CHECK(system(lists_lease) == 0);
  OK(npud_set_close(own));
  CHECK(system(lists_lease) != 0);
}

TEST(a_client_works_over_plain_tcp) {
  listen_on("tcp", "--plain-tcp");
  npud_client *client;
  OK(npud_connect(address, NULL, &client));
  share_a_set(client, "plain-tcp");
}

TEST(a_client_works_over_tls) {
  FILE *file = fopen("npud.toml", "w");
  CHECK(fputs("[[rights]]\ncertificates = ['engine']\nallow = ['use']\n", file) > 0 && !fclose(file));
  listen_on("tls", "--config npud.toml --server-cert ../server.pem --server-key ../server.key "
                   "--client-ca ../ca.pem --listen");
  npud_connect_options options = SIZED(npud_connect_options, .tls_ca = "../ca.pem");
  options.tls_cert = "../engine.pem";
  npud_client *client;
  FAILS(npud_connect(address, &options, &client), NPUD_INVALID_ARGUMENT, "BAD_ADDRESS", "NPUD_TLS_KEY");
  setenv("NPUD_TLS_KEY", "../engine.key", 1);
  options.tls_key = "absent.key";
  FAILS(npud_connect(address, &options, &client), NPUD_INVALID_ARGUMENT, "BAD_TLS_FILE", "absent.key");
  options.tls_key = NULL;
  FAILS(npud_connect(address, &options, &client), NPUD_UNAVAILABLE, "UNREACHABLE", "certificate");
  options.tls_name = "npud.test";
  OK(npud_connect(address, &options, &client));
  share_a_set(client, "cert:engine");
}

TEST(a_socket_has_three_spellings_and_a_bad_address_is_named) {
  npud_client *client;
  FAILS(npud_connect("absent.sock", NULL, &client), NPUD_UNAVAILABLE, "UNREACHABLE", "absent.sock");
  const char *bad[] = {"", "unix://", "ftp://x", "127.0.0.1:1", "tcp://127.0.0.1"};
  for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
    FAILS(npud_connect(bad[i], NULL, &client), NPUD_INVALID_ARGUMENT, "BAD_ADDRESS", bad[i]);
  }
  FAILS(npud_connect("npud.sock", &SIZED(npud_connect_options, .tls_ca = "ca.pem"), &client),
        NPUD_INVALID_ARGUMENT, "BAD_ADDRESS", "for TLS");

  start_daemon("");
  const char *good[] = {NULL, "npud.sock", "unix://npud.sock"};
  for (size_t i = 0; i < sizeof good / sizeof *good; i++) {
    OK(npud_connect(good[i], NULL, &client));
    OK(npud_client_close(client));
  }
}
