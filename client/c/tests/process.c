// Threads, forks, signals and the end of the program.

#include <pthread.h>
#include <signal.h>

#include "device.h"

enum { THREADS = 8, ROUNDS = 10 };

static npud_client *client;
static npud_buffer *words;
static npud_set *shared_set;

static pthread_t start_thread(void *(*body)(void *), size_t number) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, body, (void *)number) == 0);
  return thread;
}

static void connect_and_attach(void) {
  client = connect_locally();
  start_cann();
  put_set(client, "model", NULL, 8);
  shared_set = attach_set(client, "model");
  OK(npud_buffer_allocate(client, 0, 8, 0, &words));
}

static void close_all(void) {
  OK(npud_set_close(shared_set));
  OK(npud_buffer_close(words));
  OK(npud_client_close(client));
}

static void *work(void *number) {
  char name[32];
  snprintf(name, sizeof name, "absent-%zu", (size_t)number);
  ACL(aclrtSetDevice(0));
  for (int round = 1; round <= ROUNDS; round++) {
    npud_set *set;
    CHECK(npud_set_attach(client, NAME(name), NULL, &set) == NPUD_NOT_FOUND);
    set = attach_set(client, "model");
    CHECK(load(address_of(set, "w")) == 8);
    OK(npud_set_close(set));
    OK(npud_signal(words, 0, NPUD_SIGNAL_ADD, 1, NULL));
    OK(npud_wait(words, 0, NPUD_CMP_GE, round * THREADS, PATIENCE_MS, NULL));
    // All other threads have failed in the meantime.
    CHECK(strstr(npud_error_message(), name));
  }
  ACL(aclrtResetDevice(0));
  return NULL;
}

TEST(eight_threads_share_handles_and_each_has_its_own_error) {
  connect_and_attach();
  // The threads' attachments are then the only ones, so the mapping opens and closes among them.
  OK(npud_set_close(shared_set));
  shared_set = NULL;
  pthread_t threads[THREADS];
  for (size_t i = 0; i < THREADS; i++) threads[i] = start_thread(work, i);
  for (size_t i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
  OK(npud_wait(words, 0, NPUD_CMP_EQ, ROUNDS * THREADS, 0, NULL));
  OK(npud_set_evict(client, NAME("model"), PATIENCE_MS, 0));
  close_all();
  stop_cann();
}

static _Atomic int cancelled;

static void *wait_forever(void *kind) {
  npud_set *set;
  npud_set_options patient = SIZED(npud_set_options, .wait_ms = NPUD_FOREVER);
  npud_condition never = {words, 0, NPUD_CMP_EQ, 1};
  npud_status status;
  switch ((size_t)kind) {
    case 0: status = npud_set_watch(shared_set, NPUD_FOREVER); break;
    case 1: status = npud_wait(words, 0, NPUD_CMP_EQ, 1, NPUD_FOREVER, NULL); break;
    case 2: status = npud_wait_many(&never, 1, NPUD_ALL, NPUD_FOREVER, NULL); break;
    default: status = npud_set_attach(client, NAME("absent"), &patient, &set);
  }
  // On a busy machine, the close may come before the call.
  if (status == NPUD_INVALID_ARGUMENT && !strcmp(npud_error_reason(), "UNKNOWN_HANDLE")) return NULL;
  FAILS(status, NPUD_CANCELLED, "CLOSED", "another thread closed");
  cancelled |= 1 << (size_t)kind;
  return NULL;
}

TEST(a_close_ends_the_calls_that_wait_on_the_handle) {
  connect_and_attach();
  for (int pause_ms = 100; cancelled != 15; pause_ms *= 2) {
    int fd;
    OK(npud_set_open_loss_fd(shared_set, &fd));
    pthread_t threads[4];
    for (size_t i = 0; i < 4; i++) threads[i] = start_thread(wait_forever, i);
    usleep(1000 * pause_ms);
    close_all();
    for (size_t i = 0; i < 4; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK(close(fd) == 0);
    client = connect_locally();
    shared_set = attach_set(client, "model");
    OK(npud_buffer_allocate(client, 0, 8, 0, &words));
  }
  close_all();
  stop_cann();
}

static void after_the_parent_used_cann(void) {
  FAILS(npud_client_watch(client, 0), NPUD_LOCAL_RUNTIME, "FORKED", "forked");
  FAILS(npud_set_get_info(shared_set, &SIZED(npud_set_info)), NPUD_LOCAL_RUNTIME, "FORKED", "forked");
  FAILS(npud_signal(words, 0, NPUD_SIGNAL_SET, 1, NULL), NPUD_LOCAL_RUNTIME, "FORKED", "forked");
  close_all();

  client = connect_locally();
  put_set(client, "from-child", NULL, 9);
  FAILS(npud_set_attach(client, NAME("model"), NULL, &shared_set), NPUD_LOCAL_RUNTIME, "FORKED",
        "new program");
  OK(npud_client_close(client));
}

// The sanitizer's allocator has no fork handler, so the library's threads must be idle.
static void run_in_child(void (*body)(void)) {
  usleep(200000);
  finish_child(start_child(body));
}

TEST(a_forked_child_cannot_harm_its_parents_handles_and_can_connect) {
  connect_and_attach();
  run_in_child(after_the_parent_used_cann);
  OK(npud_set_watch(shared_set, 0));
  OK(npud_wait(words, 0, NPUD_CMP_EQ, 0, 0, NULL));
  npud_set *made = attach_set(client, "from-child");
  CHECK(load(address_of(shared_set, "w")) == 8 && load(address_of(made, "w")) == 9);
  OK(npud_set_close(made));
  close_all();
  stop_cann();
}

static void attach_and_read(void) {
  connect_and_attach();
  CHECK(load(address_of(shared_set, "w")) == 8);
  close_all();
  stop_cann();
}

TEST(a_forked_child_can_attach_if_its_parent_has_not_used_cann) {
  npud_client *parents = connect_locally();
  put_set(parents, "other", NULL, 1);
  run_in_child(attach_and_read);
  OK(npud_client_close(parents));
}

TEST(the_librarys_threads_take_none_of_the_programs_signals) {
  connect_and_attach();
  sigset_t wanted, before;
  sigemptyset(&wanted);
  sigaddset(&wanted, SIGUSR1);
  CHECK(pthread_sigmask(SIG_BLOCK, &wanted, &before) == 0 && !sigismember(&before, SIGUSR1));
  CHECK(system("grep -l '^Name:.npud' /proc/$PPID/task/*/status >threads") == 0);
  FILE *threads = fopen("threads", "r");
  int count = 0;
  for (char path[256], line[256]; fscanf(threads, "%255s", path) == 1; count++) {
    FILE *status = fopen(path, "r");
    unsigned long long blocked = 0;
    while (fgets(line, sizeof line, status)) sscanf(line, "SigBlk: %llx", &blocked);
    CHECK(blocked >> (SIGUSR1 - 1) & blocked >> (SIGTERM - 1) & blocked >> (SIGPIPE - 1) & 1);
    CHECK(!(blocked >> (SIGSEGV - 1) & 1) && !fclose(status));
  }
  CHECK(count >= 3 && !fclose(threads));
  close_all();
  stop_cann();
}

TEST(handles_can_be_closed_while_the_program_exits) {
  connect_and_attach();
  CHECK(npud_client_watch(NULL, 0) != NPUD_OK);
  CHECK(atexit(close_all) == 0);
}
