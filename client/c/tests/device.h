// What the tests do with their own CANN.

#ifndef DEVICE_H
#define DEVICE_H

#include <acl/acl.h>

#include "harness.h"

#define ACL(call) CHECK((call) == ACL_SUCCESS)

static inline void start_cann(void) {
  ACL(aclInit(NULL));
  ACL(aclrtSetDevice(0));
}

// The simulator records a violation here if libnpud still has an object.
static inline void stop_cann(void) {
  ACL(aclrtResetDevice(0));
  ACL(aclFinalize());
}

static inline int32_t load(const void *address) {
  int32_t value;
  ACL(aclrtMemcpy(&value, sizeof value, address, sizeof value, ACL_MEMCPY_DEVICE_TO_HOST));
  return value;
}

static inline void store(void *address, int32_t value) {
  ACL(aclrtMemcpy(address, sizeof value, &value, sizeof value, ACL_MEMCPY_HOST_TO_DEVICE));
}

#endif
