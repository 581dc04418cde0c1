// Wrong arguments get an error that names them.

#include "harness.h"

#define IS_NULL(call, what) FAILS(call, NPUD_INVALID_ARGUMENT, "MISSING_FIELD", "`" what "` is NULL")
#define NO_HANDLE(call, text) FAILS(call, NPUD_INVALID_ARGUMENT, "UNKNOWN_HANDLE", text)

TEST(each_function_refuses_a_null_handle_and_each_close_accepts_one) {
  SAME(npud_error_message(), "");
  npud_client *client;
  npud_buffer *buffer;
  npud_mapping *mapping;
  npud_publication *publication;
  npud_set *set;
  npud_draft *draft;
  npud_name *name = NAME("x");
  npud_grant grant = {NPUD_USER, NPUD_USE, 1};
  npud_tensor tensor = SIZED(npud_tensor);
  npud_memory_info memory = SIZED(npud_memory_info);
  int32_t word = 0;
  int fd;

  IS_NULL(npud_reconnect(NULL, 0, &client), "client");
  IS_NULL(npud_client_get_info(NULL, &SIZED(npud_client_info)), "client");
  IS_NULL(npud_client_watch(NULL, 0), "client");
  IS_NULL(npud_buffer_allocate(NULL, 0, 4, 0, &buffer), "client");
  IS_NULL(npud_buffer_open(NULL, 1, &buffer), "client");
  IS_NULL(npud_buffer_lookup(NULL, name, 0, &buffer), "client");
  IS_NULL(npud_publish(NULL, 0, &word, 4, NULL, &publication), "client");
  IS_NULL(npud_publish_new(NULL, 0, 4, NULL, &publication), "client");
  IS_NULL(npud_set_attach(NULL, name, NULL, &set), "client");
  IS_NULL(npud_set_lookup(NULL, name, NULL, &set), "client");
  IS_NULL(npud_set_verify(NULL, name, &(uint64_t){0}), "client");
  IS_NULL(npud_set_park(NULL, name), "client");
  IS_NULL(npud_set_evict(NULL, name, 0, 0), "client");
  IS_NULL(npud_draft_begin(NULL, name, NULL, &draft), "client");

  IS_NULL(npud_buffer_get_info(NULL, &SIZED(npud_buffer_info)), "buffer");
  IS_NULL(npud_buffer_write(NULL, 0, &word, 4), "buffer");
  IS_NULL(npud_buffer_read(NULL, 0, &word, 4), "buffer");
  IS_NULL(npud_buffer_grant(NULL, &grant), "buffer");
  IS_NULL(npud_buffer_revoke(NULL, NPUD_USER, 1), "buffer");
  IS_NULL(npud_buffer_attach(NULL, &mapping), "buffer");
  IS_NULL(npud_signal(NULL, 0, NPUD_SIGNAL_SET, 1, NULL), "buffer");
  IS_NULL(npud_fetch(NULL, 0, &word), "buffer");
  IS_NULL(npud_wait(NULL, 0, NPUD_CMP_EQ, 0, 0, NULL), "buffer");
  IS_NULL(npud_wait_many(&(npud_condition){.comparison = 1}, 1, NPUD_ANY, 0, NULL), "buffer");

  IS_NULL(npud_mapping_get_info(NULL, &memory), "mapping");
  IS_NULL(npud_mapping_watch(NULL, 0), "mapping");
  IS_NULL(npud_mapping_open_loss_fd(NULL, &fd), "mapping");

  IS_NULL(npud_publication_get_info(NULL, &memory), "publication");
  IS_NULL(npud_publication_open_buffer(NULL, &buffer), "publication");
  IS_NULL(npud_publication_grant(NULL, &grant), "publication");
  IS_NULL(npud_publication_revoke(NULL, NPUD_USER, 1), "publication");
  IS_NULL(npud_publication_withdraw(NULL, 0), "publication");

  IS_NULL(npud_set_get_info(NULL, &SIZED(npud_set_info)), "set");
  IS_NULL(npud_set_get_tensor(NULL, 0, &tensor), "set");
  IS_NULL(npud_set_find_tensor(NULL, "x", &tensor), "set");
  IS_NULL(npud_set_get_metadata(NULL, 0, &SIZED(npud_metadata)), "set");
  IS_NULL(npud_set_find_metadata(NULL, "x", &SIZED(npud_metadata)), "set");
  IS_NULL(npud_set_open_buffer(NULL, 0, &buffer), "set");
  IS_NULL(npud_set_grant(NULL, &grant), "set");
  IS_NULL(npud_set_revoke(NULL, NPUD_USER, 1), "set");
  IS_NULL(npud_set_watch(NULL, 0), "set");
  IS_NULL(npud_set_open_loss_fd(NULL, &fd), "set");
  IS_NULL(npud_set_wait_superseded(NULL, 0), "set");

  npud_new_tensor added = SIZED(npud_new_tensor, .name = "x", .dtype = "U8");
  IS_NULL(npud_draft_add_tensor(NULL, &added, NULL), "draft");
  IS_NULL(npud_draft_allocate(NULL, 0), "draft");
  IS_NULL(npud_draft_write(NULL, 0, 0, &word, 4), "draft");
  IS_NULL(npud_draft_attach(NULL), "draft");
  IS_NULL(npud_draft_get_tensor(NULL, 0, &tensor), "draft");
  IS_NULL(npud_draft_put_metadata(NULL, "k", "v"), "draft");
  IS_NULL(npud_draft_commit(NULL, NULL, 0), "draft");

  // Each failed call has cleared its result.
  CHECK(!client && !buffer && !mapping && !publication && !set && !draft && fd == -1);
  OK(npud_client_close(client));
  OK(npud_buffer_close(buffer));
  OK(npud_mapping_close(mapping));
  OK(npud_publication_close(publication));
  OK(npud_set_close(set));
  OK(npud_draft_close(draft));
  SAME(npud_error_message(), "`draft` is NULL");
}

TEST(a_closed_handle_or_one_of_another_kind_is_refused) {
  npud_client *client = connect_locally();
  NO_HANDLE(npud_set_watch((npud_set *)client, 0), "an npud_client, and not an npud_set");
  NO_HANDLE(npud_set_close((npud_set *)client), "an npud_client, and not an npud_set");
  NO_HANDLE(npud_client_close((npud_client *)&client), "no handle");
  OK(npud_client_close(client));
  npud_client *next = connect_locally();
  NO_HANDLE(npud_client_watch(client, 0), "has been closed");
  NO_HANDLE(npud_client_close(client), "has been closed");
  OK(npud_client_close(next));
}

TEST(null_pointers_and_wrong_values_are_named) {
  npud_client *client = connect_locally(), *other = connect_locally();
  npud_buffer *buffer, *foreign;
  npud_set *set;
  npud_publication *publication;
  OK(npud_buffer_allocate(client, 0, 4, 0, &buffer));

  IS_NULL(npud_connect(NULL, NULL, NULL), "client");
  IS_NULL(npud_use_acl_config(NULL), "path");
  IS_NULL(npud_client_get_info(client, NULL), "info");
  IS_NULL(npud_set_attach(client, NAME("x"), NULL, NULL), "set");
  IS_NULL(npud_set_attach(client, NULL, NULL, &set), "name");
  IS_NULL(npud_set_attach(client, NAME(NULL), NULL, &set), "name->name");
  IS_NULL(npud_buffer_write(buffer, 0, NULL, 4), "data");
  IS_NULL(npud_buffer_grant(buffer, NULL), "grant");
  IS_NULL(npud_fetch(buffer, 0, NULL), "value");
  IS_NULL(npud_wait_many(NULL, 1, NPUD_ANY, 0, NULL), "conditions");
  IS_NULL(npud_publish(client, 0, NULL, 4, NULL, &publication), "address");
  IS_NULL(npud_publish_new(client, 0, 4, &SIZED(npud_publish_options, .grant_count = 1), &publication),
          "grants");

  INVALID(npud_set_park(client, NAME("\xff")), "not UTF-8");
  INVALID(npud_set_park(client, &(npud_name){"x", NULL, "alice"}), "\"alice\"");
  INVALID(npud_client_watch(client, -2), "`timeout_ms` is -2");
  INVALID(npud_buffer_allocate(client, -1, 4, 0, &foreign), "`device` is -1");
  INVALID(npud_buffer_write(buffer, 0, "x", SIZE_MAX), "`data` cannot have");
  INVALID(npud_publish_new(client, 0, 0, NULL, &publication), "`size` is 0");
  INVALID(npud_buffer_grant(buffer, &(npud_grant){0, NPUD_USE, 1}), "`grantee` is 0");
  INVALID(npud_buffer_grant(buffer, &(npud_grant){NPUD_USER, 3, 1}), "`access` is 3");
  INVALID(npud_buffer_revoke(buffer, NPUD_USER, 1ull << 32), "no uid");
  INVALID(npud_signal(buffer, 0, 0, 1, NULL), "`op` is 0");
  INVALID(npud_wait(buffer, 0, 7, 0, 0, NULL), "`comparison` is 7");
  INVALID(npud_wait_many(NULL, 0, NPUD_ANY, 0, NULL), "`count` is 0");
  FAILS(npud_buffer_allocate(client, 0, 4, NPUD_FORCE, &foreign), NPUD_UNIMPLEMENTED, "UNSUPPORTED",
        "0x10");

  OK(npud_buffer_allocate(other, 0, 4, 0, &foreign));
  npud_condition conditions[] = {{buffer, 0, NPUD_CMP_EQ, 0}, {foreign, 0, NPUD_CMP_EQ, 0}};
  INVALID(npud_wait_many(conditions, 1, 0, 0, NULL), "`quorum` is 0");
  INVALID(npud_wait_many(conditions, 2, NPUD_ANY, 0, NULL), "different clients");
  OK(npud_buffer_close(foreign));
  OK(npud_buffer_close(buffer));
  OK(npud_client_close(other));
  OK(npud_client_close(client));
}

TEST(a_struct_from_a_newer_header_works_unless_it_sets_a_new_field) {
  start_daemon("");
  struct {
    npud_connect_options known;
    uint64_t added;
  } options = {{.struct_size = sizeof options}, 1};
  npud_client *client;
  FAILS(npud_connect(NULL, &options.known, &client), NPUD_UNIMPLEMENTED, "UNSUPPORTED", "a field");
  options.added = 0;
  OK(npud_connect(NULL, &options.known, &client));

  struct {
    npud_client_info known;
    uint64_t added;
  } info = {{.struct_size = sizeof info}, 1};
  OK(npud_client_get_info(client, &info.known));
  CHECK(info.known.struct_size == sizeof info && info.known.lease != 0 && info.added == 0);
  size_t wrong[] = {0, sizeof(npud_client_info) - 8, sizeof(npud_client_info) + 1, SIZE_MAX};
  for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
    info.known.struct_size = wrong[i];
    INVALID(npud_client_get_info(client, &info.known), "`info->struct_size`");
  }
  OK(npud_client_close(client));
}
