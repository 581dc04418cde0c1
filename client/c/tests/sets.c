// Making, walking, replacing and losing sets.

#include <poll.h>

#include "device.h"

TEST(a_set_gives_back_its_tensors_and_metadata) {
  npud_client *client = connect_locally();
  start_cann();
  npud_name name = {.name = "model", .name_space = "team"};
  npud_draft *draft;
  OK(npud_draft_begin(client, &name, &SIZED(npud_draft_options, .fingerprint = "r1"), &draft));
  int64_t shape[] = {16, 32}, strides[] = {1, 16};
  npud_new_tensor added = SIZED(npud_new_tensor, .name = "plain", .dtype = "BF16", .rank = 2);
  added.shape = shape;
  OK(npud_draft_add_tensor(draft, &added, NULL));
  added.name = "padded", added.size = 4096, added.has_format = 1, added.format = 29;
  OK(npud_draft_add_tensor(draft, &added, NULL));
  OK(npud_draft_allocate(draft, 0));
  added.name = "transposed", added.size = 1024, added.has_format = 0, added.strides = strides;
  size_t index;
  OK(npud_draft_add_tensor(draft, &added, &index));
  OK(npud_draft_allocate(draft, 1));
  OK(npud_draft_write(draft, 1, 8, &(int32_t){41}, 4));
  OK(npud_draft_write(draft, index, 0, &(int32_t){42}, 4));
  OK(npud_draft_put_metadata(draft, "b", "größe"));
  OK(npud_draft_put_metadata(draft, "a", ""));
  OK(npud_draft_commit(draft, NULL, 0));
  OK(npud_draft_close(draft));

  npud_set *set;
  FAILS(npud_set_attach(client, NAME("model"), NULL, &set), NPUD_NOT_FOUND, "UNKNOWN_NAME", "model");
  OK(npud_set_attach(client, &name, NULL, &set));
  // The set keeps the connection.
  OK(npud_client_close(client));
  npud_set_info info = SIZED(npud_set_info);
  OK(npud_set_get_info(set, &info));
  SAME(info.fingerprint, "r1");
  CHECK(info.version == 1 && info.tensor_count == 3 && info.metadata_count == 2);
  CHECK(info.buffer_count == 2 && info.size >= 6144 && !info.is_parked && !info.outlives_daemon);

  npud_tensor it = SIZED(npud_tensor);
  OK(npud_set_get_tensor(set, 0, &it));
  SAME(it.name, "plain");
  SAME(it.dtype, "BF16");
  CHECK(it.rank == 2 && it.shape[0] == 16 && it.shape[1] == 32 && it.size == 1024);
  CHECK(it.strides[0] == 32 && it.strides[1] == 1 && it.format == 2 && load(it.address) == 0);
  OK(npud_set_find_tensor(set, "padded", &it));
  CHECK(it.format == 29 && it.offset == 1536 && load((char *)it.address + 8) == 41);
  OK(npud_set_get_tensor(set, 2, &it));
  CHECK(it.strides[1] == 16 && it.buffer_index == 1 && it.device == 1 && it.physical_device == 1);
  ACL(aclrtSetDevice(1));
  CHECK(load(it.address) == 42);
  FAILS(npud_set_get_tensor(set, 3, &it), NPUD_OUT_OF_RANGE, "OUT_OF_BOUNDS", "no tensor 3");
  FAILS(npud_set_find_tensor(set, "x", &it), NPUD_NOT_FOUND, "UNKNOWN_NAME", "no tensor \"x\"");

  npud_metadata entry = SIZED(npud_metadata);
  OK(npud_set_get_metadata(set, 0, &entry));
  CHECK(!strcmp(entry.key, "a") && entry.value_size == 0);
  OK(npud_set_find_metadata(set, "b", &entry));
  CHECK(!strcmp(entry.value, "größe") && entry.value_size == 7);
  FAILS(npud_set_get_metadata(set, 2, &entry), NPUD_OUT_OF_RANGE, "OUT_OF_BOUNDS", "entry 2");
  FAILS(npud_set_find_metadata(set, "c", &entry), NPUD_NOT_FOUND, "UNKNOWN_NAME", "\"c\"");
  OK(npud_set_watch(set, 0));
  OK(npud_set_close(set));
  ACL(aclrtResetDevice(1));
  stop_cann();
}

TEST(the_program_fills_a_draft_with_its_own_cann_and_keeps_the_addresses) {
  npud_client *client = connect_locally();
  start_cann();
  npud_draft *draft;
  OK(npud_draft_begin(client, NAME("model"), NULL, &draft));
  OK(npud_draft_add_tensor(draft, &SIZED(npud_new_tensor, .name = "w", .dtype = "I32"), NULL));
  OK(npud_draft_allocate(draft, 0));
  npud_tensor tensor = SIZED(npud_tensor);
  OK(npud_draft_get_tensor(draft, 0, &tensor));
  CHECK(tensor.address == NULL && tensor.device == -1);
  OK(npud_draft_attach(draft));
  OK(npud_draft_get_tensor(draft, 0, &tensor));
  store(tensor.address, 7);
  OK(npud_draft_commit(draft, NULL, 0));
  FAILS(npud_draft_write(draft, 0, 0, "x", 1), NPUD_FAILED_PRECONDITION, "COMMITTED", "committed");

  npud_set *set = attach_set(client, "model");
  OK(npud_draft_close(draft));
  CHECK(address_of(set, "w") == tensor.address && load(tensor.address) == 7);
  FAILS(npud_set_evict(client, NAME("model"), 0, 0), NPUD_DEADLINE_EXCEEDED, "STILL_IN_USE", "");
  OK(npud_set_close(set));
  OK(npud_set_evict(client, NAME("model"), PATIENCE_MS, 0));
  OK(npud_client_close(client));
  stop_cann();
}

TEST(a_draft_refuses_bad_tensors_and_steps_in_the_wrong_order) {
  npud_client *client = connect_locally();
  npud_draft *draft, *second;
  OK(npud_draft_begin(client, NAME("model"), NULL, &draft));
  FAILS(npud_draft_begin(client, NAME("model"), NULL, &second), NPUD_ALREADY_EXISTS, "NAME_TAKEN", "");
  FAILS(npud_draft_allocate(draft, 0), NPUD_FAILED_PRECONDITION, "EMPTY_SET", "no added tensor");

  int64_t shape[] = {-1, INT64_MAX};
  npud_new_tensor it = SIZED(npud_new_tensor, .name = "w", .dtype = "F32", .rank = 2);
  FAILS(npud_draft_add_tensor(draft, &it, NULL), NPUD_INVALID_ARGUMENT, "MISSING_FIELD", "shape");
  it.shape = shape;
  INVALID(npud_draft_add_tensor(draft, &it, NULL), "negative -1");
  shape[0] = 2;
  INVALID(npud_draft_add_tensor(draft, &it, NULL), "too large");
  shape[1] = 2, it.dtype = "float";
  INVALID(npud_draft_add_tensor(draft, &it, NULL), "dtype \"float\"");
  it.dtype = "F32", it.strides = shape;
  INVALID(npud_draft_add_tensor(draft, &it, NULL), "needs a `size`");
  it.strides = NULL;
  OK(npud_draft_add_tensor(draft, &it, NULL));
  FAILS(npud_draft_add_tensor(draft, &it, NULL), NPUD_ALREADY_EXISTS, "NAME_TAKEN", "\"w\"");

  FAILS(npud_draft_write(draft, 0, 0, "x", 1), NPUD_FAILED_PRECONDITION, "EMPTY_SET", "no memory");
  FAILS(npud_draft_commit(draft, NULL, 0), NPUD_FAILED_PRECONDITION, "EMPTY_SET", "no memory");
  FAILS(npud_draft_allocate(draft, 9), NPUD_NOT_FOUND, "UNKNOWN_DEVICE", "device 9");
  OK(npud_draft_allocate(draft, 0));
  FAILS(npud_draft_write(draft, 0, 15, "xy", 2), NPUD_OUT_OF_RANGE, "OUT_OF_BOUNDS", "16 bytes");

  // Only the daemon compares a stated size with the shape.
  it.name = "short", it.size = 1;
  OK(npud_draft_add_tensor(draft, &it, NULL));
  INVALID(npud_draft_allocate(draft, 0), "short");
  FAILS(npud_draft_commit(draft, NULL, 0), NPUD_FAILED_PRECONDITION, "CLOSED", "discarded");
  OK(npud_draft_close(draft));
  OK(npud_draft_begin(client, NAME("model"), NULL, &draft));
  OK(npud_draft_close(draft));
  put_set(client, "model", NULL, 1);
  OK(npud_client_close(client));
}

TEST(an_importer_keeps_its_version_and_hears_of_the_next) {
  npud_client *client = connect_locally();
  start_cann();
  put_set(client, "model", "r1", 1);
  npud_set *old = attach_set(client, "model"), *new;
  FAILS(npud_set_wait_superseded(old, 10), NPUD_DEADLINE_EXCEEDED, "WAIT_TIMEOUT", "10 ms");
  npud_set_options wanted = SIZED(npud_set_options, .fingerprint = "r2");
  FAILS(npud_set_attach(client, NAME("model"), &wanted, &new), NPUD_FAILED_PRECONDITION,
        "FINGERPRINT_MISMATCH", "r1");

  put_set(client, "model", "r2", 2);
  OK(npud_set_wait_superseded(old, PATIENCE_MS));
  OK(npud_set_watch(old, 0));
  OK(npud_set_attach(client, NAME("model"), &wanted, &new));
  CHECK(load(address_of(old, "w")) == 1 && load(address_of(new, "w")) == 2);
  OK(npud_set_close(old));
  OK(npud_set_close(new));
  OK(npud_client_close(client));
  stop_cann();
}

TEST(a_changed_set_needs_consent_and_a_parked_set_is_restored) {
  npud_client *client = connect_locally();
  start_cann();
  put_set(client, "model", NULL, 1);
  npud_set *set = attach_set(client, "model");
  store(address_of(set, "w"), 2);
  OK(npud_set_close(set));
  uint64_t changed;
  OK(npud_set_verify(client, NAME("model"), &changed));
  CHECK(changed == 1);
  FAILS(npud_set_attach(client, NAME("model"), NULL, &set), NPUD_FAILED_PRECONDITION, "SET_CHANGED", "");

  OK(npud_set_park(client, NAME("model")));
  npud_set_options options = SIZED(npud_set_options, .flags = NPUD_LEAVE_PARKED);
  OK(npud_set_lookup(client, NAME("model"), &options, &set));
  npud_set_info info = SIZED(npud_set_info);
  OK(npud_set_get_info(set, &info));
  CHECK(info.is_parked && info.changed_tensors == 1 && address_of(set, "w") == NULL);
  FAILS(npud_set_watch(set, 0), NPUD_FAILED_PRECONDITION, "INVALID_FIELD", "only looked up");
  OK(npud_set_close(set));

  options.flags = NPUD_ACCEPT_CHANGED;
  OK(npud_set_attach(client, NAME("model"), &options, &set));
  CHECK(load(address_of(set, "w")) == 2);
  OK(npud_set_close(set));
  OK(npud_client_close(client));
  stop_cann();
}

TEST(a_forced_eviction_reaches_the_watch_and_the_descriptor) {
  npud_client *client = connect_locally();
  put_set(client, "model", NULL, 1);
  npud_set *set = attach_set(client, "model");
  struct pollfd loss = {.events = POLLIN};
  OK(npud_set_open_loss_fd(set, &loss.fd));
  CHECK(poll(&loss, 1, 20) == 0);
  OK(npud_set_evict(client, NAME("model"), 0, NPUD_FORCE));
  CHECK(poll(&loss, 1, PATIENCE_MS) == 1 && close(loss.fd) == 0);
  FAILS(npud_set_watch(set, 0), NPUD_MEMORY_LOST, "EVICTED", "");
  FAILS(npud_set_wait_superseded(set, NPUD_FOREVER), NPUD_MEMORY_LOST, "EVICTED", "");
  OK(npud_set_close(set));
  OK(npud_client_close(client));
  ACL(aclFinalize());
}

TEST(without_keepers_the_daemons_death_is_a_loss_and_raises_no_sigpipe) {
  npud_client *client = connect_locally();
  put_set(client, "model", NULL, 1);
  npud_set *set = attach_set(client, "model");
  npud_buffer *buffer;
  OK(npud_buffer_allocate(client, 0, 4, 0, &buffer));
  for (int i = 0; i < 100; i++) OK(npud_signal(buffer, 0, NPUD_SIGNAL_ADD, 1, NULL));
  OK(npud_client_watch(client, 0));
  kill_daemon();
  for (int i = 0; i < 100; i++) {
    FAILS(npud_signal(buffer, 0, NPUD_SIGNAL_ADD, 1, NULL), NPUD_UNAVAILABLE, "DISCONNECTED", "");
  }
  FAILS(npud_set_watch(set, PATIENCE_MS), NPUD_MEMORY_LOST, "DISCONNECTED", "");
  FAILS(npud_client_watch(client, PATIENCE_MS), NPUD_UNAVAILABLE, "DISCONNECTED", "");
  OK(npud_buffer_close(buffer));
  OK(npud_set_close(set));
  OK(npud_client_close(client));
  ACL(aclFinalize());
}

TEST(with_keepers_a_set_stays_mapped_through_a_restart) {
  start_daemon("--keeper-dir keepers");
  npud_client *old = connect_locally(), *new;
  start_cann();
  put_set(old, "model", NULL, 5);
  npud_set *set = attach_set(old, "model");
  npud_set_info info = SIZED(npud_set_info);
  OK(npud_set_get_info(set, &info));
  CHECK(info.outlives_daemon);

  kill_daemon();
  FAILS(npud_client_watch(old, PATIENCE_MS), NPUD_UNAVAILABLE, "DISCONNECTED", "");
  FAILS(npud_reconnect(old, 0, &new), NPUD_UNAVAILABLE, "UNREACHABLE", "npud.sock");
  OK(npud_set_watch(set, 50));
  CHECK(load(address_of(set, "w")) == 5);

  start_daemon("--keeper-dir keepers");
  OK(npud_reconnect(old, NPUD_FOREVER, &new));
  OK(npud_client_close(old));
  npud_set *again;
  OK(npud_set_attach(new, NAME("model"), &SIZED(npud_set_options, .wait_ms = PATIENCE_MS), &again));
  CHECK(address_of(again, "w") == address_of(set, "w"));
  OK(npud_set_evict(new, NAME("model"), 0, NPUD_FORCE));
  FAILS(npud_set_watch(set, PATIENCE_MS), NPUD_MEMORY_LOST, "EVICTED", "");
  OK(npud_set_close(set));
  OK(npud_set_close(again));
  OK(npud_client_close(new));
  stop_cann();
}
