#include "harness.h"

#include <netinet/in.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>

enum { MOST_TESTS = 100, TEST_SECONDS = 60 };

static struct {
  const char *name;
  void (*run)(void);
} tests[MOST_TESTS];
static size_t test_count;
static pid_t daemon_pid;

void add_test(const char *name, void (*test)(void)) {
  CHECK(test_count < MOST_TESTS);
  tests[test_count].name = name;
  tests[test_count++].run = test;
}

void fail(const char *file, int line, const char *what) {
  fprintf(stderr, "%s:%d: %s\n  the last error is %s: %s\n", file, line, what, npud_error_reason(),
          npud_error_message());
  _exit(1);
}

bool is_error(npud_status actual, npud_status status, const char *reason, const char *text) {
  if (actual != status) fprintf(stderr, "the status is %d\n", actual);
  return actual == status && !strcmp(npud_error_reason(), reason) &&
         strstr(npud_error_message(), text);
}

static bool daemon_listens(void) {
  struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = "npud.sock"};
  int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  bool listens = connect(fd, (struct sockaddr *)&address, sizeof address) == 0;
  close(fd);
  return listens;
}

void start_daemon(const char *flags) {
  char command[1024];
  const char *chips = strstr(flags, "--cann-dir") ? "" : "--sim";
  snprintf(command, sizeof command, "exec npud serve %s %s 2>>daemon.log", chips, flags);
  daemon_pid = fork();
  if (daemon_pid == 0) {
    execl("/bin/sh", "sh", "-c", command, (char *)NULL);
    _exit(127);
  }
  while (!daemon_listens()) {
    CHECK(waitpid(daemon_pid, NULL, WNOHANG) == 0);
    usleep(10000);
  }
}

void kill_daemon(void) {
  CHECK(kill(daemon_pid, SIGKILL) == 0 && waitpid(daemon_pid, NULL, 0) == daemon_pid);
  daemon_pid = 0;
}

int free_port(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(bind(fd, (struct sockaddr *)&address, size) == 0);
  CHECK(getsockname(fd, (struct sockaddr *)&address, &size) == 0);
  close(fd);
  return ntohs(address.sin_port);
}

npud_client *connect_locally(void) {
  if (!daemon_pid) start_daemon("");
  npud_client *client;
  OK(npud_connect(NULL, NULL, &client));
  return client;
}

uint64_t lease_of(npud_client *client) {
  npud_client_info info = SIZED(npud_client_info);
  OK(npud_client_get_info(client, &info));
  return info.lease;
}

pid_t start_child(void (*body)(void)) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    body();
    // A leak check here would report what only the parent's threads point to.
    _exit(0);
  }
  return child;
}

void finish_child(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

void put_set(npud_client *client, const char *name, const char *fingerprint, int32_t value) {
  npud_draft_options options =
      SIZED(npud_draft_options, .fingerprint = fingerprint, .flags = NPUD_REPLACE);
  npud_draft *draft;
  OK(npud_draft_begin(client, NAME(name), &options, &draft));
  OK(npud_draft_add_tensor(draft, &SIZED(npud_new_tensor, .name = "w", .dtype = "I32"), NULL));
  OK(npud_draft_allocate(draft, 0));
  OK(npud_draft_write(draft, 0, 0, &value, sizeof value));
  OK(npud_draft_commit(draft, NULL, 0));
  OK(npud_draft_close(draft));
}

npud_set *attach_set(npud_client *client, const char *name) {
  npud_set *set;
  OK(npud_set_attach(client, NAME(name), NULL, &set));
  return set;
}

void *address_of(npud_set *set, const char *name) {
  npud_tensor tensor = SIZED(npud_tensor);
  OK(npud_set_find_tensor(set, name, &tensor));
  return tensor.address;
}

static void set_path(const char *variable, const char *folder, const char *file) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, file);
  setenv(variable, path, 1);
}

static bool passes(void (*test)(void), const char *folder) {
  pid_t group = fork();
  CHECK(group >= 0);
  if (group == 0) {
    CHECK(setpgid(0, 0) == 0 && chdir(folder) == 0);
    set_path("NPUD_SOCKET", folder, "npud.sock");
    set_path("NPUD_SIM_DIR", folder, "host");
    alarm(TEST_SECONDS);
    test();
    exit(0);
  }
  int status;
  CHECK(waitpid(group, &status, 0) == group);
  if (WIFSIGNALED(status)) fprintf(stderr, "the test ended with signal %d\n", WTERMSIG(status));

  // The daemon is in the test's process group. It records its leaks when it stops.
  kill(-group, status == 0 ? SIGTERM : SIGKILL);
  while (waitpid(-group, NULL, 0) > 0) continue;
  char command[1024];
  snprintf(command, sizeof command,
           "cd %s && { test ! -d keepers || npud keeper --keeper-dir keepers --stop >/dev/null; }"
           " && ! grep -s . host/violations && ! grep -s panicked daemon.log",
           folder);
  return system(command) == 0 && status == 0;
}

// An argument selects the tests whose names contain it. The folders are made in the current one.
int main(int argc, char **argv) {
  // This process then becomes the parent of each daemon whose test has ended.
  CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
  int run = 0, failed = 0;
  for (size_t i = 0; i < test_count; i++) {
    if (argc > 1 && !strstr(tests[i].name, argv[1])) continue;
    char name[] = "test.XXXXXX", folder[4096];
    CHECK(mkdtemp(name) && realpath(name, folder));
    bool has_passed = passes(tests[i].run, folder);
    fprintf(stderr, "%s %s\n", has_passed ? "ok    " : "FAILED", tests[i].name);
    run++;
    failed += !has_passed;
  }
  fprintf(stderr, "%d passed, %d failed\n", run - failed, failed);
  return failed > 0 || (run == 0 && argc == 1);
}
