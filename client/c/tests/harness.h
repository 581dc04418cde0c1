// Runs each test in a process of its own, in a new folder, with a simulated daemon of its own.

#ifndef HARNESS_H
#define HARNESS_H

#include <npud.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#define TEST(name)                                                             \
  static void name(void);                                                      \
  __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
  static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == NPUD_OK)
// The call must fail with this status and this reason, and its message must contain `text`.
#define FAILS(call, status, reason, text) CHECK(is_error(call, status, reason, text))
#define INVALID(call, text) FAILS(call, NPUD_INVALID_ARGUMENT, "INVALID_FIELD", text)
#define SAME(left, right) CHECK(strcmp(left, right) == 0)

#define SIZED(type, ...) ((type){.struct_size = sizeof(type), __VA_ARGS__})
#define NAME(text) (&(npud_name){.name = text})

// How long a test waits for something that must happen.
enum { PATIENCE_MS = 20000 };

void add_test(const char *name, void (*test)(void));
_Noreturn void fail(const char *file, int line, const char *what);
bool is_error(npud_status actual, npud_status status, const char *reason, const char *text);

// Starts the daemon with more flags, and waits until it listens.
void start_daemon(const char *flags);
void kill_daemon(void);
// Returns a port on the loopback address that is free now.
int free_port(void);

// Also starts the daemon, if the test has not done so.
npud_client *connect_locally(void);
uint64_t lease_of(npud_client *client);

// Runs `body` in a child. A child that uses CANN must be started before this process uses it.
pid_t start_child(void (*body)(void));
void finish_child(pid_t child);

// Commits a set with one tensor, "w", of four bytes with this value. It replaces an earlier one.
void put_set(npud_client *client, const char *name, const char *fingerprint, int32_t value);
npud_set *attach_set(npud_client *client, const char *name);
void *address_of(npud_set *set, const char *tensor);

#endif
