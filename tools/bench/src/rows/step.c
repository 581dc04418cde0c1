/* An ordinary ACL program. For each line on stdin, it times a step of launches and prints nanoseconds.
 * Usage: step LIBRARY DEVICE OBJECT FUNCTION LAUNCHES
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define FIND(name, ...) int (*name)(__VA_ARGS__) = (int (*)(__VA_ARGS__))dlsym(cann, #name)
#define OK(call)                                                        \
    do {                                                                \
        int code = (call);                                              \
        if (code) return printf("%s failed with %d\n", #call, code), 1; \
    } while (0)

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int count, char **arguments) {
    void *cann = count == 6 ? dlopen(arguments[1], RTLD_NOW) : NULL, *module, *function, *stream;
    if (!cann) return printf("%s\n", dlerror()), 1;
    FIND(aclInit, const char *);
    FIND(aclrtSetDevice, int);
    FIND(aclrtCreateStream, void **);
    FIND(aclrtSynchronizeStream, void *);
    FIND(aclrtBinaryLoadFromFile, const char *, void *, void **);
    FIND(aclrtBinaryGetFunction, void *, const char *, void **);
    FIND(aclrtLaunchKernelWithHostArgs, void *, uint32_t, void *, void *, void *, size_t, void *, size_t);
    OK(aclInit(NULL));
    OK(aclrtSetDevice(atoi(arguments[2])));
    OK(aclrtCreateStream(&stream));
    OK(aclrtBinaryLoadFromFile(arguments[3], NULL, &module));
    OK(aclrtBinaryGetFunction(module, arguments[4], &function));
    while (getchar() != EOF) {
        long long start = now();
        for (uint64_t left = atoi(arguments[5]); left > 0; left--)
            OK(aclrtLaunchKernelWithHostArgs(function, 1, stream, NULL, &left, sizeof left, NULL, 0));
        OK(aclrtSynchronizeStream(stream));
        printf("%lld\n", now() - start);
        fflush(stdout);
    }
    return 0;
}
