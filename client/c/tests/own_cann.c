// How the library shares the program's CANN.

#include "device.h"

TEST(the_programs_context_stays_current_and_its_chip_stays_open) {
  npud_client *client = connect_locally();
  put_set(client, "model", NULL, 3);
  // The library must not search for another CANN.
  setenv("NPUD_CANN_DIR", "/nonexistent", 1);
  ACL(aclInit(NULL));
  ACL(aclrtSetDevice(1));
  ACL(aclrtSetDevice(0));
  aclrtContext own, current;
  ACL(aclrtCreateContext(&own, 0));
  void *kept;
  ACL(aclrtMalloc(&kept, 64, ACL_MEM_MALLOC_HUGE_FIRST));
  store(kept, 4);

  npud_set *set = attach_set(client, "model");
  npud_publication *elsewhere;
  OK(npud_publish_new(client, 1, 64, NULL, &elsewhere));
  ACL(aclrtGetCurrentContext(&current));
  CHECK(current == own && load(address_of(set, "w")) == 3);
  OK(npud_publication_close(elsewhere));
  OK(npud_set_close(set));
  OK(npud_client_close(client));
  ACL(aclrtGetCurrentContext(&current));
  CHECK(current == own && load(kept) == 4);

  ACL(aclrtFree(kept));
  ACL(aclrtDestroyContext(own));
  ACL(aclrtResetDevice(1));
  stop_cann();
}

TEST(a_set_can_be_attached_before_the_programs_aclinit) {
  npud_client *client = connect_locally();
  put_set(client, "model", NULL, 3);
  npud_set *set = attach_set(client, "model");
  aclrtContext current;
  CHECK(aclrtGetCurrentContext(&current) != ACL_SUCCESS);
  CHECK(aclInit(NULL) == ACL_ERROR_REPEAT_INITIALIZE);
  // The mapping also outlives the program's own use of the chip.
  for (int round = 0; round < 2; round++) {
    ACL(aclrtSetDevice(0));
    CHECK(load(address_of(set, "w")) == 3);
    ACL(aclrtResetDevice(0));
  }
  OK(npud_set_close(set));
  OK(npud_client_close(client));
  ACL(aclFinalize());
}

TEST(the_library_starts_cann_with_the_programs_file) {
  INVALID(npud_use_acl_config("acl.json"), "acl.json");
  FILE *file = fopen("acl.json", "w");
  CHECK(fputs("{\"defaultDevice\": {\"default_device\": \"0\"}}", file) > 0 && !fclose(file));
  OK(npud_use_acl_config("acl.json"));
  npud_client *client = connect_locally();
  put_set(client, "model", NULL, 3);
  npud_set *set = attach_set(client, "model");
  // Only the file gives this thread a device.
  CHECK(load(address_of(set, "w")) == 3);
  OK(npud_set_close(set));
  OK(npud_client_close(client));
}

static void check_numbering(const char *daemons_flags) {
  start_daemon(daemons_flags);
  setenv("ASCEND_RT_VISIBLE_DEVICES", "1", 1);
  npud_client *client = connect_locally();
  start_cann();
  put_set(client, "model", NULL, 3);
  npud_set *set = attach_set(client, "model");
  npud_tensor tensor = SIZED(npud_tensor);
  OK(npud_set_get_tensor(set, 0, &tensor));
  CHECK(tensor.device == 0 && tensor.physical_device == 1 && load(tensor.address) == 3);
  OK(npud_set_close(set));
  OK(npud_client_close(client));
  stop_cann();
}

TEST(devices_are_numbered_as_the_programs_cann_numbers_them) { check_numbering(""); }

// The library then asks CANN for the numbers, as it does on a real host.
TEST(devices_are_numbered_the_same_if_the_daemon_loads_its_cann) {
  check_numbering("--cann-dir ../cann");
}

TEST(a_simulator_without_the_daemons_host_is_refused) {
  start_daemon("");
  unsetenv("NPUD_SIM_DIR");
  npud_client *client = connect_locally();
  put_set(client, "model", NULL, 3);
  npud_set *set;
  FAILS(npud_set_attach(client, NAME("model"), NULL, &set), NPUD_LOCAL_RUNTIME, "LOCAL_CANN",
        "NPUD_SIM_DIR must name");
  OK(npud_set_evict(client, NAME("model"), PATIENCE_MS, 0));
  OK(npud_client_close(client));
}
