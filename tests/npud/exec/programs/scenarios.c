/* Each scenario checks its own results. Usage: scenarios NAME */
#include <pthread.h>
#include <sys/wait.h>

#include "acl.h"

enum { COUNT = 1024, BYTES = 4 * COUNT, MIB = 1 << 20 };
static const char *const KERNELS[] = {"add_f32", "sleep_us", "fault", "hang", "nop", NULL};
enum { ADD, SLEEP, FAULT, HANG, NOP };

static int launch(int kernel, Handle stream, uint64_t first, void *a, void *b, uint64_t count) {
    uint64_t words[] = {first, (uintptr_t)a, (uintptr_t)b, count};
    return rtKernelLaunch(KERNELS[kernel], 1, words, sizeof words, NULL, stream);
}

static int run(int kernel, Handle stream, uint64_t first) { return launch(kernel, stream, first, NULL, NULL, 0); }
static int add(Handle stream, float *sums, float *addends) { return launch(ADD, stream, (uintptr_t)sums, sums, addends, COUNT); }

static float *vector(float value) {
    float host[COUNT], *device;
    for (int index = 0; index < COUNT; index++) host[index] = value;
    OK(aclrtMalloc(&device, BYTES, 0));
    OK(aclrtMemcpy(device, BYTES, host, BYTES, TO_DEVICE));
    return device;
}

static int last_of(float *device) {
    float value;
    OK(aclrtMemcpy(&value, 4, device + COUNT - 1, 4, TO_HOST));
    return (int)value;
}

static Handle new_stream(void) {
    Handle stream;
    OK(aclrtCreateStream(&stream));
    return stream;
}

/* Tells the test that it may act, and waits for its answer. */
static void pause_for_test(void) {
    puts("ready"), fflush(stdout);
    getchar();
}

static void *one_thread(void *argument) {
    int number = (int)(intptr_t)argument, device;
    float *host;
    OK(aclrtSetDevice(number % 4));
    Handle stream = number < 4 ? NULL : new_stream();
    float *sums = vector(0);
    OK(aclrtMallocHost(&host, BYTES));
    for (int round = 1; round <= 30; round++) {
        float *addends = vector(number + 1);
        for (int turn = 0; turn < 10; turn++) OK(add(stream, sums, addends));
        OK(aclrtFree(addends));
        OK(aclrtMemcpyAsync(host, BYTES, sums, BYTES, TO_HOST, stream));
        OK(aclrtSynchronizeStream(stream));
        for (int index = 0; index < COUNT; index++) EXPECT(10 * round * (number + 1), (int)host[index]);
    }
    OK(aclrtGetDevice(&device));
    EXPECT(number % 4, device);
    OK(aclrtFreeHost(host) || aclrtFree(sums) || aclrtResetDevice(device));
    return NULL;
}

static void threads(void) {
    pthread_t all[8];
    for (intptr_t index = 0; index < 8; index++) OK(pthread_create(&all[index], NULL, one_thread, (void *)index));
    for (int index = 0; index < 8; index++) OK(pthread_join(all[index], NULL));
}

/* A queued copy reads and writes pinned memory at its turn, and not at the call. */
static void copy_times(void) {
    enum { LARGE = 5 * MIB + 3 };
    Handle stream = new_stream(), other = new_stream();
    float *word = vector(0);
    char *first, *second, *on_device, *copy;
    int status;
    OK(aclrtMallocHost(&first, LARGE) || aclrtMallocHost(&second, LARGE));
    OK(aclrtMalloc(&on_device, LARGE, 0) || aclrtMalloc(&copy, LARGE, 0));
    memset(first, 1, LARGE), memset(second, 2, LARGE);
    OK(aclrtValueWait(word, 7, 1, stream));
    OK(aclrtMemcpyAsync(on_device, LARGE, first, LARGE, TO_DEVICE, stream));
    OK(aclrtMemcpyAsync(second, LARGE, on_device, LARGE, TO_HOST, stream));
    OK(aclrtMemcpyAsync(copy, LARGE, second, LARGE, TO_DEVICE, stream));
    EXPECT(507046, aclrtSynchronizeStreamWithTimeout(stream, 20));
    OK(aclrtStreamQuery(stream, &status));
    EXPECT(1, status);
    EXPECT(2, second[LARGE - 1]);
    for (int index = 0; index < LARGE; index++) first[index] = (char)(index % 251);
    OK(aclrtValueWrite(word, 7, 0, other));
    char *pageable = malloc(LARGE);
    OK(aclrtMemcpyAsync(pageable, LARGE, copy, LARGE, TO_HOST, stream));
    OK(memcmp(pageable, first, LARGE) || memcmp(second, first, LARGE));
}

/* The kernel is queued behind a wait that only this thread can end, so the free must not block either. */
static void frees(void) {
    Handle stream = new_stream(), other = new_stream(), notify;
    float *sums = vector(1), *addends = vector(2);
    char *large;
    OK(aclrtCreateNotify(&notify, 0));
    OK(aclrtWaitAndResetNotify(notify, stream, 0));
    OK(add(stream, sums, addends));
    OK(aclrtFree(addends));
    for (int count = 0; count < 4; count++) vector(100);
    OK(aclrtRecordNotify(notify, other));
    OK(aclrtSynchronizeStream(stream));
    EXPECT(3, last_of(sums));
    /* The chip has room for one such block, so the second waits for the delayed free of the first. */
    OK(aclrtMalloc(&large, 40 * MIB, 0));
    OK(run(SLEEP, stream, 100000));
    OK(aclrtFree(large));
    OK(aclrtMalloc(&large, 40 * MIB, 0));
    EXPECT(207001, aclrtMalloc(&large, 40 * MIB, 0));
}

/* Work that is queued after a free does not delay it, and the free itself is no work. */
static void prompt_frees(void) {
    Handle stream = new_stream(), notify;
    char *large;
    int status;
    for (int round = 0; round < 100; round++) {
        float *unused = vector(0);
        OK(run(NOP, stream, 0) || aclrtFree(unused) || aclrtSynchronizeStream(stream));
        OK(aclrtStreamQuery(stream, &status) || status);
    }
    OK(aclrtCreateNotify(&notify, 0) || aclrtMalloc(&large, 40 * MIB, 0) || run(SLEEP, stream, 10000));
    OK(aclrtFree(large) || aclrtWaitAndResetNotify(notify, stream, 0) || aclrtMalloc(&large, 40 * MIB, 0));
}

/* The clean-up after a fault frees memory that a sibling stream's launch, not yet sent, still uses. */
static void frees_in_a_failed_context(void) {
    Handle failing = new_stream(), sibling = new_stream();
    float *word = vector(0), *sums = vector(1), *ones = vector(1);
    uint64_t seven = 7;
    OK(aclrtSetStreamFailureMode(failing, 1) || aclrtValueWait(word, seven, 1, sibling) || add(sibling, sums, ones));
    OK(run(FAULT, failing, 0));
    EXPECT(507015, aclrtSynchronizeStream(failing));
    OK(aclrtFree(sums));
    usleep(50000);
    float *next = vector(5);
    OK(aclrtMemcpy(word, 8, &seven, 8, TO_DEVICE));
    usleep(50000);
    EXPECT(1, next != sums && last_of(next) == 5);
}

static void dropped_records(void) {
    Handle stream = new_stream(), waiter = new_stream(), event, module, nop;
    OK(aclrtBinaryLoadFromFile("basic.o", NULL, &module) || aclrtBinaryGetFunction(module, "nop", &nop));
    OK(aclrtCreateEvent(&event) || run(SLEEP, stream, 20000) || aclrtLaunchKernel(nop, 1, (void *)8, 8, stream));
    OK(aclrtRecordEvent(event, stream) || aclrtStreamWaitEvent(waiter, event));
    EXPECT(507000, aclrtSynchronizeStream(waiter));
    EXPECT(507015, aclrtSynchronizeStream(stream));

    OK(aclrtCreateEventWithFlag(&event, 1) || run(HANG, stream, 0) || aclrtRecordEvent(event, stream));
    OK(aclrtStreamWaitEvent(waiter, event) || aclrtStreamAbort(stream) || aclrtSynchronizeStream(waiter));
}

static void *launch_more(void *stream) {
    OK(aclrtSetDevice(0));
    for (int count = 0; count < 200; count++) OK(run(SLEEP, stream, 1000) || usleep(200));
    return NULL;
}

/* Another thread keeps the stream busy, which must not hide the fault from this synchronization. */
static void shared_stream(void) {
    Handle stream = new_stream();
    pthread_t other;
    OK(run(SLEEP, stream, 20000) || run(FAULT, stream, 0) || pthread_create(&other, NULL, launch_more, stream));
    EXPECT(507015, aclrtSynchronizeStream(stream));
    OK(pthread_join(other, NULL) || aclrtSynchronizeStream(stream));
}

static void faults(void) {
    Handle stream = new_stream(), waiter = new_stream(), event;
    float *sums = vector(0), *ones = vector(1);
    OK(aclrtCreateEvent(&event));
    OK(add(stream, sums, ones) || run(FAULT, stream, 5) || add(stream, sums, ones));
    OK(aclrtRecordEvent(event, stream) || aclrtStreamWaitEvent(waiter, event) || add(waiter, sums, ones));
    OK(aclrtSynchronizeEvent(event) || aclrtSynchronizeStream(waiter));
    EXPECT(507015, aclrtSynchronizeStream(stream));
    EXPECT(1, strstr(aclGetRecentErrMsg(), "faulted on purpose (5)") != NULL);
    OK(aclrtSynchronizeDevice());
    EXPECT(3, last_of(sums));

    OK(run(FAULT, stream, 0) || run(HANG, stream, 0) || add(stream, sums, ones) || aclrtStreamAbort(stream));
    OK(add(stream, sums, ones) || aclrtSynchronizeStream(stream));
    EXPECT(4, last_of(sums));

    OK(aclrtSetStreamFailureMode(stream, 1) || add(stream, sums, ones) || run(FAULT, stream, 6));
    add(stream, sums, ones);
    for (int count = 0; count < 2; count++) EXPECT(507015, aclrtSynchronizeStream(stream));
    EXPECT(507015, add(waiter, sums, ones));
    EXPECT(5, last_of(sums));
    OK(aclrtResetDevice(0) || aclrtSetDevice(0) || run(NOP, NULL, 0) || aclrtSynchronizeStream(NULL));
}

/* A failure that is no kernel's fault drops the later work, up to the synchronization that reports it. */
static void refusals(void) {
    static char too_many[8192];
    Handle stream = new_stream(), waiter = new_stream(), event;
    float *sums = vector(0), *ones = vector(1);
    OK(aclrtCreateEvent(&event) || add(stream, sums, ones));
    OK(rtKernelLaunch(KERNELS[NOP], 1, too_many, sizeof too_many, NULL, stream) || add(stream, sums, ones));
    OK(aclrtRecordEvent(event, stream) || aclrtStreamWaitEvent(waiter, event) || add(waiter, sums, ones));
    EXPECT(107000, aclrtSynchronizeEvent(event));
    EXPECT(107000, aclrtSynchronizeStream(stream));
    EXPECT(1, strstr(aclGetRecentErrMsg(), "4096") != NULL);
    EXPECT(507000, aclrtSynchronizeStream(waiter));
    OK(add(stream, sums, ones) || aclrtSynchronizeDevice());
    EXPECT(2, last_of(sums));
}

static void timing(void) {
    Handle start, end;
    float millis;
    OK(aclrtCreateEvent(&start) || aclrtCreateEvent(&end));
    OK(aclrtRecordEvent(start, NULL) || run(SLEEP, NULL, 20000) || aclrtRecordEvent(end, NULL));
    OK(aclrtSynchronizeEvent(end) || aclrtEventElapsedTime(&millis, start, end));
    EXPECT(1, millis >= 19.9);
}

/* A mixed kernel takes the sync address, from the program or from an argument handle. */
static void sync_address(void) {
    Handle module, function, args, parameter;
    float *to = vector(0);
    uint64_t words[3] = {0, (uintptr_t)to, 24}, echoed[3];
    uint32_t size;
    OK(aclrtBinaryLoadFromFile("probes.o", NULL, &module) || aclrtBinaryGetFunction(module, "echo_mixed", &function));
    OK(rtGetC2cCtrlAddr(&words[0], &size));
    OK(aclrtLaunchKernelWithHostArgs(function, 1, NULL, NULL, words, sizeof words, NULL, 0));
    OK(aclrtKernelArgsInit(function, &args) || aclrtKernelArgsAppend(args, words + 1, 16, &parameter));
    OK(aclrtKernelArgsFinalize(args) || aclrtLaunchKernelWithConfig(function, 1, NULL, NULL, args, NULL));
    OK(aclrtMemcpyAsync(echoed, sizeof echoed, to, sizeof echoed, TO_HOST, NULL));
    OK(memcmp(echoed, words, sizeof words));
}

static void groups(void) {
    uint32_t count, other_count, value, infos[4][14];
    size_t written;
    Handle info = aclrtCreateGroupInfo();
    OK(aclrtGetGroupCount(&count) || rtGetGroupCount(&other_count) || aclrtGetAllGroupInfo(info));
    EXPECT(1, count == 2 && other_count == 2);
    OK(aclrtGetGroupInfoDetail(info, 1, 0, &value, 4, &written) || aclrtDestroyGroupInfo(info));
    EXPECT(2, value);
    OK(aclrtSetGroup(1) || rtSetGroup(1) || rtGetGroupInfo(-1, infos, 4));
    EXPECT(1, infos[0][1] == 0 && infos[1][0] == 1 && infos[1][1] == 1 && infos[1][2] == 2);
    EXPECT(107014, aclrtSetGroup(3));
}

static void killed(void) {
    float *sums = vector(0), *ones = vector(1);
    char *host;
    OK(aclrtMallocHost(&host, MIB));
    /* The launches name the buffers only in their bytes, and are still queued when the test acts. */
    OK(run(HANG, NULL, 0));
    for (int count = 0; count < 100; count++) OK(add(NULL, sums, ones));
    OK(run(NOP, new_stream(), 0));
    EXPECT(507046, aclrtSynchronizeStreamWithTimeout(NULL, 50));
    pause_for_test();
}

static void forks(void) {
    float *sums = vector(1);
    int status;
    if (fork() == 0) {
        EXPECT(507000, add(NULL, sums, sums));
        EXPECT(1, strstr(aclGetRecentErrMsg(), "forked") != NULL);
        EXPECT(507000, aclrtFree(sums));
        exit(0);
    }
    wait(&status);
    OK(status || add(NULL, sums, sums) || aclrtSynchronizeStream(NULL));
    EXPECT(2, last_of(sums));
}

static void *wait_for(void *stream) {
    OK(aclrtSetDevice(0));
    EXPECT(507901, aclrtSynchronizeStream(stream));
    return NULL;
}

static void daemon_dies(void) {
    Handle hung = new_stream(), waiting = new_stream(), idle = new_stream(), event, more;
    float *sums = vector(0);
    char *large = calloc(1, 40 * MIB), *on_device;
    pthread_t waiter;
    OK(aclrtMalloc(&on_device, 40 * MIB, 0) || aclrtCreateEvent(&event));
    OK(run(HANG, hung, 0) || aclrtRecordEvent(event, hung) || aclrtValueWait(sums, 1, 1, waiting));
    OK(pthread_create(&waiter, NULL, wait_for, hung));
    pause_for_test();
    OK(pthread_join(waiter, NULL));
    EXPECT(507901, aclrtSynchronizeEvent(event));
    EXPECT(507901, aclrtSynchronizeStream(waiting));
    for (int count = 0; count < 3; count++) run(NOP, idle, 0);
    EXPECT(507901, aclrtSynchronizeStream(idle));
    EXPECT(507901, run(NOP, idle, 0));
    EXPECT(507901, aclrtMemcpy(large, 8, on_device, 8, TO_HOST));
    EXPECT(507901, aclrtMemcpy(on_device, 40 * MIB, large, 40 * MIB, TO_DEVICE));
    EXPECT(507901, aclrtMalloc(&sums, 8, 0));
    EXPECT(507901, aclrtCreateStream(&more));
    OK(aclrtDestroyStream(hung) || aclrtResetDeviceForce(0));
}

static float *freed_at_exit;
static Handle used_at_exit;

static void clean_up(void) {
    Handle args;
    if (aclrtKernelArgsInit(used_at_exit, &args) || aclrtKernelArgsFinalize(args)) _exit(1);
    if (add(NULL, freed_at_exit, freed_at_exit) || aclrtSynchronizeStream(NULL) || last_of(freed_at_exit) != 2) _exit(1);
    if (aclrtFree(freed_at_exit) || aclrtResetDevice(0)) _exit(1);
    puts("cleaned up");
}

static void at_exit(void) {
    Handle module, args;
    OK(aclrtBinaryLoadFromFile("basic.o", NULL, &module) || aclrtBinaryGetFunction(module, "nop", &used_at_exit));
    OK(aclrtKernelArgsInit(used_at_exit, &args));
    freed_at_exit = vector(1), atexit(clean_up);
}

static void quota(void) {
    char *memory;
    OK(aclrtMalloc(&memory, 6 * MIB, 0));
    EXPECT(207001, aclrtMalloc(&memory, 6 * MIB, 0));
    EXPECT(1, strstr(aclGetRecentErrMsg(), "device-memory") != NULL);
}

int aclrtMallocPhysical(void);
Handle aclCreateDataBuffer(void *, size_t);

static void not_carried(void) {
    for (int count = 0; count < 2; count++) EXPECT(200001, aclrtMallocPhysical());
    puts(aclGetRecentErrMsg());
    EXPECT(1, aclCreateDataBuffer(NULL, 0) == NULL);
}

int main(int count, char **arguments) {
#define SCENARIO(name) {#name, name}
    const struct { const char *name; void (*run)(void); } scenarios[] = {
        SCENARIO(threads), SCENARIO(copy_times), SCENARIO(frees), SCENARIO(faults), SCENARIO(timing),
        SCENARIO(sync_address), SCENARIO(groups), SCENARIO(killed), SCENARIO(forks), SCENARIO(daemon_dies),
        SCENARIO(at_exit), SCENARIO(quota), SCENARIO(refusals), SCENARIO(not_carried), SCENARIO(prompt_frees),
        SCENARIO(frees_in_a_failed_context), SCENARIO(dropped_records), SCENARIO(shared_stream),
    };
    EXPECT(2, count);
    register_kernels("basic.o", KERNELS);
    OK(aclInit(NULL) || aclrtSetDevice(0));
    for (size_t index = 0; index < sizeof scenarios / sizeof *scenarios; index++)
        if (strcmp(scenarios[index].name, arguments[1]) == 0) return scenarios[index].run(), 0;
    return 2;
}
