// This file is built into a program of its own, which does not link CANN.

#include <dlfcn.h>

#include "harness.h"

TEST(a_cann_that_the_program_opens_later_is_found) {
  npud_client *client = connect_locally();
  put_set(client, "model", NULL, 3);
  npud_set *set;
  FAILS(npud_set_attach(client, NAME("model"), NULL, &set), NPUD_LOCAL_RUNTIME, "LOCAL_CANN",
        "npud sim cann");

  // Neither its symbols nor its path lead to this library afterwards.
  CHECK(system("npud sim cann -o cann") == 0);
  void *cann = dlopen("cann/lib64/libascendcl.so", RTLD_NOW | RTLD_LOCAL);
  CHECK(cann && chdir("/") == 0);
  set = attach_set(client, "model");

  int (*set_device)(int32_t), (*copy)(void *, size_t, const void *, size_t, int);
  *(void **)&set_device = dlsym(cann, "aclrtSetDevice");
  *(void **)&copy = dlsym(cann, "aclrtMemcpy");
  enum { DEVICE_TO_HOST = 2 };
  int32_t value;
  CHECK(set_device(0) == 0 && copy(&value, 4, address_of(set, "w"), 4, DEVICE_TO_HOST) == 0);
  CHECK(value == 3);
  OK(npud_set_close(set));
  OK(npud_client_close(client));
}
