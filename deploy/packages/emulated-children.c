// make-emulator preloads this library into each emulated program. The host's kernel cannot start an
// aarch64 program, so the library inserts EMULATOR before the first aarch64 program in a command
// line. For example, it inserts EMULATOR before `npud` in `unshare npud demo`.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __typeof__(execvp) *next_execvp;
static __typeof__(posix_spawnp) *next_posix_spawnp;

__attribute__((constructor)) static void start(void) {
  // The host's own programs cannot load this library. EMULATOR sets the variable again for the others.
  unsetenv("LD_PRELOAD");
  // Look these up now, because the child of a fork may not call dlsym.
  next_execvp = dlsym(RTLD_NEXT, "execvp");
  next_posix_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
}

static bool needs_emulator(const char *path) {
  if (access(path, X_OK) != 0) return false;
  Elf64_Ehdr header;
  int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  bool is_whole = read(file, &header, sizeof header) == sizeof header;
  close(file);
  return is_whole && header.e_machine == EM_AARCH64;
}

static int count(char *const words[]) {
  int length = 0;
  while (words[length]) length++;
  return length;
}

// `command` must have room for one more word and the final null. Returns the file to start.
static const char *rewrite(const char *file, char *const words[], char *command[]) {
  bool is_inserted = false;
  char **next = command;
  for (; *words; words++) {
    if (!is_inserted && (is_inserted = needs_emulator(*words))) *next++ = EMULATOR;
    *next++ = *words;
  }
  *next = 0;
  return is_inserted ? command[0] : file;
}

int execvp(const char *file, char *const words[]) {
  char *command[count(words) + 2];
  return next_execvp(rewrite(file, words, command), command);
}

int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const words[], char *const env[]) {
  char *command[count(words) + 2];
  return next_posix_spawnp(pid, rewrite(file, words, command), actions, attributes, command, env);
}

// qemu generates /proc/self/stat with the start time of the calling thread, but the simulator needs
// the start time of the process.
int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  mode_t mode = va_arg(rest, mode_t);
  va_end(rest);
  char real[64];
  if (strcmp(path, "/proc/self/stat") == 0) {
    snprintf(real, sizeof real, "/proc/self/task/%d/stat", getpid());
    path = real;
  }
  return openat(AT_FDCWD, path, flags, mode);
}
