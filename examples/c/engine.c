// An inference engine that restarts with its weights on the chip. The first run loads the weights
// into a resident set. Each later run only attaches that set.
//
//     engine [REVISION [SECONDS]]
//
// Another REVISION replaces the set. The engine then serves for SECONDS, or until the set is lost.

#include <acl/acl.h>
#include <inttypes.h>
#include <npud.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEVICE = 0, ROWS = 4, COLUMNS = 8, ELEMENTS = ROWS * COLUMNS, LAYERS = 2 };

static const npud_name MODEL = {.name = "toy-model"};

static void check(npud_status status) {
  if (status != NPUD_OK) {
    fprintf(stderr, "engine: %s (%s)\n", npud_error_message(), npud_error_reason());
    exit(1);
  }
}

static void check_acl(aclError error) {
  if (error != ACL_SUCCESS) {
    fprintf(stderr, "engine: CANN failed with %d\n", error);
    exit(1);
  }
}

static void load_weights(npud_draft *draft) {
  const int64_t shape[] = {ROWS, COLUMNS};
  for (int layer = 0; layer < LAYERS; layer++) {
    char name[32];
    snprintf(name, sizeof name, "layers.%d.weight", layer);
    npud_new_tensor tensor = {
        .struct_size = sizeof tensor, .name = name, .dtype = "F32", .rank = 2, .shape = shape};
    check(npud_draft_add_tensor(draft, &tensor, NULL));
  }
  check(npud_draft_allocate(draft, DEVICE));

  for (size_t layer = 0; layer < LAYERS; layer++) {
    // A real engine reads these from its checkpoint.
    float weights[ELEMENTS];
    for (size_t i = 0; i < ELEMENTS; i++) weights[i] = (float)(i * (layer + 1));
    check(npud_draft_write(draft, layer, 0, weights, sizeof weights));
  }
  check(npud_draft_put_metadata(draft, "architecture", "toy"));
  check(npud_draft_commit(draft, NULL, 0));
}

static void use_weights(npud_set *set) {
  npud_set_info info = {.struct_size = sizeof info};
  check(npud_set_get_info(set, &info));
  npud_metadata architecture = {.struct_size = sizeof architecture};
  check(npud_set_find_metadata(set, "architecture", &architecture));
  printf("version %" PRIu64 " of a %s model\n", info.version, architecture.value);

  for (size_t index = 0; index < info.tensor_count; index++) {
    npud_tensor tensor = {.struct_size = sizeof tensor};
    check(npud_set_get_tensor(set, index, &tensor));

    // A real engine gives `tensor.address` to its kernels.
    float weights[ELEMENTS], sum = 0;
    check_acl(aclrtMemcpy(weights, sizeof weights, tensor.address, tensor.size,
                          ACL_MEMCPY_DEVICE_TO_HOST));
    for (size_t i = 0; i < tensor.size / sizeof *weights; i++) sum += weights[i];
    printf("%s %s sums to %g\n", tensor.name, tensor.dtype, sum);
  }
  fflush(stdout);
}

int main(int argc, char **argv) {
  const char *revision = argc > 1 ? argv[1] : "1";
  int64_t serving_ms = argc > 2 ? 1000 * atoll(argv[2]) : 0;
  check_acl(aclInit(NULL));
  check_acl(aclrtSetDevice(DEVICE));

  npud_client *client;
  check(npud_connect(NULL, NULL, &client));

  // If several replicas start at once, one gets the draft, and the others wait for its commit.
  npud_draft_options making = {.struct_size = sizeof making,
                               .fingerprint = revision,
                               .wait_ms = NPUD_FOREVER,
                               .flags = NPUD_REPLACE};
  npud_draft *draft;
  check(npud_draft_begin(client, &MODEL, &making, &draft));
  puts(draft ? "loading the weights" : "the weights are already on the chip");
  if (draft) load_weights(draft);
  check(npud_draft_close(draft));

  npud_set_options wanted = {.struct_size = sizeof wanted, .fingerprint = revision};
  npud_set *set;
  check(npud_set_attach(client, &MODEL, &wanted, &set));
  use_weights(set);

  // A real engine does this on a thread of its own, or polls `npud_set_open_loss_fd`.
  npud_status status = npud_set_watch(set, serving_ms);
  if (status == NPUD_MEMORY_LOST) {
    printf("the weights were lost: %s\n", npud_error_reason());
  } else {
    check(status);
  }

  check(npud_set_close(set));
  check(npud_client_close(client));
  check_acl(aclrtResetDevice(DEVICE));
  check_acl(aclFinalize());
  return 0;
}
