/* A host twin for the kernel scale_f32(out, in, f32 factor, u32 n): out[i] = in[i] * factor.
 *
 *     cc -shared -fPIC -I acl/sim/include -o twins.so examples/twins/scale.c
 */
#include <string.h>

#include "npud_twin.h"

enum { PIECE = 1024 };

NPUD_TWIN(scale_f32) {
    struct {
        uint64_t out, in;
        float factor;
        uint32_t n;
    } args;
    if (launch->args_size < sizeof args) return 1;
    memcpy(&args, launch->args, sizeof args);

    float values[PIECE];
    for (size_t done = 0; done < args.n; done += PIECE) {
        size_t count = args.n - done < PIECE ? args.n - done : PIECE;
        size_t offset = done * sizeof(float), size = count * sizeof(float);
        if (launch->read(launch, args.in + offset, values, size)) return 1;
        for (size_t i = 0; i < count; i++) values[i] *= args.factor;
        if (launch->write(launch, args.out + offset, values, size)) return 1;
    }
    return 0;
}
