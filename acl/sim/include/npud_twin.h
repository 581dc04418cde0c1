/* Host twins for npud's simulator: C functions that run in place of a kernel's AI Core code.
 *
 * Build them into a shared library, and name it in NPUD_SIM_TWINS or --sim-twins. For the kernel
 * Op_<32 hex digits>_<tiling key>, with or without _mix_aic or _mix_aiv, the simulator takes the
 * first that exists of NPUD_TWIN(Op_<hash>_<key>), NPUD_TWIN(Op_<key>) and NPUD_TWIN(Op).
 *
 * A twin runs once per launch, whatever the block count, and returns 0. Any other value is a
 * device fault. Twins on different chips run at the same time. A twin must not call CANN.
 */
#ifndef NPUD_TWIN_H
#define NPUD_TWIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define NPUD_TWIN_LINKAGE extern "C"
extern "C" {
#else
#define NPUD_TWIN_LINKAGE
#endif

/* aclrtLaunchKernelAttr */
typedef struct npud_attribute {
    uint32_t id;
    uint32_t value[4];
} npud_attribute;

/* Valid until the twin returns, on the twin's thread. Pass the pointer on, never a copy. */
typedef struct npud_launch npud_launch;
struct npud_launch {
    /* The function's full name, without _mix_aic or _mix_aiv. */
    const char *name;
    /* The argument block. It may be unaligned, so memcpy from it. */
    const void *args;
    size_t args_size;
    const npud_attribute *attributes;
    size_t attribute_count;
    uint32_t blocks;
    /* Copy `size` bytes between device memory and the twin's own buffer, and return 0.
     * A range outside one allocation is refused, and so is every access after it. The launch
     * then faults, whatever the twin returns. Placeholder data can be read but not written. */
    int (*read)(const npud_launch *launch, uint64_t address, void *to, size_t size);
    int (*write)(const npud_launch *launch, uint64_t address, const void *from, size_t size);
};

#ifdef __cplusplus
}
#endif

/* Starts the definition of a kernel's twin, whose parameter is `launch`. */
#define NPUD_TWIN(kernel)                                    \
    NPUD_TWIN_LINKAGE __attribute__((visibility("default"))) \
    int npud_twin_##kernel(const npud_launch *launch)

#endif
