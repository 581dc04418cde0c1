// Buffers, grants, publications and signals.

#include <poll.h>
#include <pthread.h>
#include <signal.h>

#include "device.h"

enum { HUGE_PAGE = 2 << 20, DATA = 0, READY = 4, ATTACHED = 8 };

TEST(a_large_write_is_read_back_and_a_refused_one_writes_nothing) {
  npud_client *client = connect_locally();
  size_t size = (33 << 20) + 5;
  unsigned char *written = malloc(size), *read = malloc(size);
  for (size_t i = 0; i < size; i++) written[i] = (unsigned char)(i % 251 + 1);
  npud_buffer *buffer;
  OK(npud_buffer_allocate(client, 1, size + 3, 0, &buffer));
  FAILS(npud_buffer_write(buffer, 4, written, size), NPUD_OUT_OF_RANGE, "OUT_OF_BOUNDS", "offset 4");
  OK(npud_buffer_read(buffer, 4, read, 1));
  CHECK(read[0] == 0);
  OK(npud_buffer_write(buffer, 3, written, size));
  OK(npud_buffer_read(buffer, 3, read, size));
  CHECK(memcmp(written, read, size) == 0);
  FAILS(npud_buffer_read(buffer, UINT64_MAX, read, 2), NPUD_OUT_OF_RANGE, "OUT_OF_BOUNDS", "");
  OK(npud_buffer_write(buffer, 0, NULL, 0));
  OK(npud_buffer_read(buffer, 0, NULL, 0));
  free(written);
  free(read);
  OK(npud_buffer_close(buffer));
  OK(npud_client_close(client));
}

TEST(a_grant_gives_what_it_says_and_a_revoke_takes_the_mapping) {
  npud_client *owner = connect_locally(), *guest = connect_locally();
  start_cann();
  npud_buffer *buffer, *opened;
  OK(npud_buffer_allocate(owner, 0, 64, NPUD_SHAREABLE, &buffer));
  npud_buffer_info info = SIZED(npud_buffer_info);
  OK(npud_buffer_get_info(buffer, &info));
  CHECK(info.size == 64 && info.physical_device == 0);
  FAILS(npud_buffer_open(guest, info.id, &opened), NPUD_NOT_FOUND, "UNKNOWN_HANDLE", "");

  npud_grant grant = {NPUD_LEASE, NPUD_USE, lease_of(guest)};
  OK(npud_buffer_grant(buffer, &grant));
  OK(npud_buffer_open(guest, info.id, &opened));
  OK(npud_buffer_write(opened, 0, &(int32_t){9}, 4));
  npud_mapping *mapping;
  FAILS(npud_buffer_attach(opened, &mapping), NPUD_PERMISSION_DENIED, "NOT_GRANTED", "");
  grant.access = NPUD_ATTACH;
  FAILS(npud_buffer_grant(opened, &grant), NPUD_PERMISSION_DENIED, "NOT_THE_OWNER", "");
  OK(npud_buffer_grant(buffer, &grant));
  OK(npud_buffer_attach(opened, &mapping));
  npud_memory_info memory = SIZED(npud_memory_info);
  OK(npud_mapping_get_info(mapping, &memory));
  CHECK(memory.size == 64 && memory.device == 0 && load(memory.address) == 9);

  struct pollfd loss = {.events = POLLIN};
  OK(npud_mapping_open_loss_fd(mapping, &loss.fd));
  OK(npud_buffer_revoke(buffer, NPUD_LEASE, grant.id));
  CHECK(poll(&loss, 1, PATIENCE_MS) == 1);
  FAILS(npud_mapping_watch(mapping, 0), NPUD_MEMORY_LOST, "REVOKED", "");
  OK(npud_mapping_close(mapping));
  OK(npud_buffer_close(opened));
  OK(npud_buffer_close(buffer));
  OK(npud_client_close(guest));
  OK(npud_client_close(owner));
  stop_cann();
}

TEST(signals_satisfy_each_comparison_and_quorum) {
  npud_client *client = connect_locally();
  npud_buffer *words;
  OK(npud_buffer_allocate(client, 0, 8, 0, &words));
  OK(npud_signal(words, 4, NPUD_SIGNAL_SET, -7, NULL));
  for (int i = 0; i < 2; i++) OK(npud_signal(words, 4, NPUD_SIGNAL_ADD, 2, "only once"));
  int32_t seen;
  OK(npud_fetch(words, 4, &seen));
  CHECK(seen == -5);

  // Each row says whether the word satisfies the comparison with -6, -5 and -4.
  const char *expected[] = {
      [NPUD_CMP_EQ] = "010", [NPUD_CMP_NE] = "101", [NPUD_CMP_GT] = "100",
      [NPUD_CMP_GE] = "110", [NPUD_CMP_LT] = "001", [NPUD_CMP_LE] = "011",
  };
  for (npud_comparison comparison = NPUD_CMP_EQ; comparison <= NPUD_CMP_LE; comparison++) {
    for (int i = 0; i < 3; i++) {
      npud_status status = expected[comparison][i] == '1' ? NPUD_OK : NPUD_DEADLINE_EXCEEDED;
      CHECK(npud_wait(words, 4, comparison, i - 6, 0, NULL) == status);
    }
  }

  npud_condition conditions[] = {{words, 0, NPUD_CMP_GT, 0}, {words, 4, NPUD_CMP_LT, 0}};
  npud_outcome outcomes[2];
  OK(npud_wait_many(conditions, 2, NPUD_ANY, NPUD_FOREVER, outcomes));
  CHECK(!outcomes[0].is_satisfied && outcomes[1].is_satisfied && outcomes[1].value == -5);
  FAILS(npud_wait_many(conditions, 2, NPUD_ALL, 10, NULL), NPUD_DEADLINE_EXCEEDED, "WAIT_TIMEOUT", "");
  FAILS(npud_fetch(words, 2, &seen), NPUD_INVALID_ARGUMENT, "MISALIGNED_WORD", "");
  FAILS(npud_fetch(words, 8, &seen), NPUD_OUT_OF_RANGE, "OUT_OF_BOUNDS", "");
  SAME(npud_error_detail("limit"), "8");
  CHECK(npud_error_detail("absent") == NULL && npud_error_detail(NULL) == NULL);
  OK(npud_buffer_close(words));
  OK(npud_client_close(client));
}

// The importer waits for this cause of a loss. With none, it detaches when it sees a second signal.
static const char *awaited_loss;

static void import(void) {
  npud_client *client = connect_locally();
  start_cann();
  npud_buffer *buffer;
  OK(npud_buffer_lookup(client, NAME("cache"), NPUD_FOREVER, &buffer));
  npud_mapping *mapping;
  OK(npud_buffer_attach(buffer, &mapping));
  npud_memory_info memory = SIZED(npud_memory_info);
  OK(npud_mapping_get_info(mapping, &memory));
  int32_t seen;
  OK(npud_wait(buffer, READY, NPUD_CMP_GE, 1, PATIENCE_MS, &seen));
  CHECK(seen == 1 && load((char *)memory.address + DATA) == 77);
  OK(npud_signal(buffer, ATTACHED, NPUD_SIGNAL_SET, 1, NULL));
  if (awaited_loss) {
    FAILS(npud_mapping_watch(mapping, PATIENCE_MS), NPUD_MEMORY_LOST, awaited_loss, "");
  } else {
    while (load((char *)memory.address + READY) != 2) usleep(1000);
  }
  OK(npud_mapping_close(mapping));
  OK(npud_buffer_close(buffer));
  OK(npud_client_close(client));
  stop_cann();
}

static pid_t start_importer(const char *loss) {
  start_daemon("");
  awaited_loss = loss;
  return start_child(import);
}

// Returns when the importer has seen the data. With no address, the library allocates the memory.
static npud_publication *publish(void *address, uint64_t flags) {
  npud_client *client = connect_locally();
  npud_publish_options options = SIZED(npud_publish_options, .name = NAME("cache"), .flags = flags);
  npud_grant grant = {NPUD_USER, NPUD_ATTACH, getuid()};
  options.grants = &grant, options.grant_count = 1;
  npud_publication *publication;
  OK(address ? npud_publish(client, 0, address, 64, &options, &publication)
             : npud_publish_new(client, 0, 64, &options, &publication));
  npud_memory_info memory = SIZED(npud_memory_info);
  OK(npud_publication_get_info(publication, &memory));
  CHECK(address ? memory.address == address : memory.size == 4096);
  store((char *)memory.address + DATA, 77);

  npud_buffer *buffer;
  OK(npud_publication_open_buffer(publication, &buffer));
  OK(npud_signal(buffer, READY, NPUD_SIGNAL_SET, 1, NULL));
  OK(npud_wait(buffer, ATTACHED, NPUD_CMP_EQ, 1, PATIENCE_MS, NULL));
  OK(npud_buffer_close(buffer));
  OK(npud_client_close(client));
  return publication;
}

static char *allocate_page(void) {
  void *page;
  ACL(aclrtMalloc(&page, HUGE_PAGE, ACL_MEM_MALLOC_HUGE_FIRST));
  for (int offset = 0; offset < 1024; offset += 4) store((char *)page + offset, 0);
  return page;
}

TEST(a_withdrawal_waits_for_the_importer) {
  pid_t importer = start_importer(NULL);
  start_cann();
  char *page = allocate_page();
  npud_publication *publication = publish(page, 0);
  FAILS(npud_publication_withdraw(publication, 20), NPUD_DEADLINE_EXCEEDED, "STILL_IN_USE", "");
  store(page + READY, 2);
  OK(npud_publication_withdraw(publication, PATIENCE_MS));
  OK(npud_publication_close(publication));
  ACL(aclrtFree(page));
  stop_cann();
  finish_child(importer);
}

static void *withdraw_for_ever(void *publication) {
  OK(npud_publication_withdraw(publication, NPUD_FOREVER));
  return NULL;
}

TEST(a_withdrawal_delays_no_call_of_another_thread) {
  pid_t importer = start_importer(NULL);
  start_cann();
  char *page = allocate_page();
  npud_publication *publication = publish(page, 0);
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, withdraw_for_ever, publication) == 0);
  // The daemon refuses a grant once the other thread's withdrawal has begun.
  npud_grant grant = {NPUD_USER, NPUD_ATTACH, getuid()};
  while (npud_publication_grant(publication, &grant) == NPUD_OK) usleep(1000);
  FAILS(npud_publication_withdraw(publication, 0), NPUD_DEADLINE_EXCEEDED, "STILL_IN_USE", "");
  store(page + READY, 2);
  OK(npud_publication_withdraw(publication, PATIENCE_MS));
  CHECK(pthread_join(thread, NULL) == 0);
  OK(npud_publication_close(publication));
  ACL(aclrtFree(page));
  stop_cann();
  finish_child(importer);
}

TEST(closing_a_publication_tells_the_importer_and_lets_the_program_free) {
  pid_t importer = start_importer("REVOKED");
  start_cann();
  char *page = allocate_page();
  npud_client *client = connect_locally();
  npud_publication *publication;
  FAILS(npud_publish(client, 0, page + 512, 64, NULL, &publication), NPUD_LOCAL_RUNTIME,
        "LOCAL_CANN", "NPUD_EXPOSE_PAGES");
  FAILS(npud_publish(client, 0, page, 4 * HUGE_PAGE, NULL, &publication), NPUD_OUT_OF_RANGE,
        "OUT_OF_BOUNDS", "");
  OK(npud_client_close(client));
  OK(npud_publication_close(publish(page + 512, NPUD_EXPOSE_PAGES)));
  ACL(aclrtFree(page));
  stop_cann();
  finish_child(importer);
}

TEST(a_publications_revoke_ends_it_for_the_importer) {
  pid_t importer = start_importer("REVOKED");
  start_cann();
  npud_publication *publication = publish(NULL, 0);
  OK(npud_publication_revoke(publication, NPUD_USER, getuid()));
  finish_child(importer);
  OK(npud_publication_close(publication));
  stop_cann();
}

TEST(on_a_950_a_close_says_that_an_importer_still_has_the_memory) {
  setenv("NPUD_SIM_SOC", "950", 1);
  pid_t importer = start_importer("REVOKED");
  start_cann();
  npud_publication *publication = publish(allocate_page(), 0);
  CHECK(kill(importer, SIGSTOP) == 0);
  FAILS(npud_publication_close(publication), NPUD_DEADLINE_EXCEEDED, "STILL_IN_USE", "keep its");
  CHECK(kill(importer, SIGCONT) == 0);
  finish_child(importer);
}

TEST(published_memory_can_be_freed_after_a_refusal_and_after_the_daemons_death) {
  npud_client *client = connect_locally(), *guest = connect_locally();
  start_cann();
  char *page = allocate_page(), *other = allocate_page();
  npud_publish_options options = SIZED(npud_publish_options, .name = NAME("cache"));
  npud_publication *publication, *refused;
  OK(npud_publish(client, 0, page, 64, &options, &publication));
  FAILS(npud_publish(client, 0, other, 64, &options, &refused), NPUD_ALREADY_EXISTS, "NAME_TAKEN", "");
  ACL(aclrtFree(other));

  npud_buffer *buffer;
  FAILS(npud_buffer_lookup(guest, NAME("cache"), 0, &buffer), NPUD_NOT_FOUND, "UNKNOWN_NAME", "");
  OK(npud_publication_grant(publication, &(npud_grant){NPUD_GROUP, NPUD_USE, getgid()}));
  OK(npud_buffer_lookup(guest, NAME("cache"), 0, &buffer));
  kill_daemon();
  OK(npud_publication_close(publication));
  ACL(aclrtFree(page));
  OK(npud_buffer_close(buffer));
  OK(npud_client_close(guest));
  OK(npud_client_close(client));
  stop_cann();
}
