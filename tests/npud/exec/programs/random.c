/* Makes seeded random ACL calls, wrong ones too, and prints each code and a hash of each result.
 *
 * The output must not depend on timing. So only one stream at a time has unordered work, and the
 * program orders it before it uses another stream or the host. Usage: random SEED STEPS
 */
#include "acl.h"

enum { DEVICES = 2, CONTEXTS = 4, STREAMS = 6, EVENTS = 5, BLOCKS = 7, PINNED = 2, SIZE = 4096 };
/* A slot keeps its handle after the object has gone, so that later calls pass a stale handle. */
typedef struct { Handle handle; int is_live, device, context; } Slot;

static Slot contexts[CONTEXTS], streams[STREAMS], events[EVENTS];
static struct { char *start; size_t size; int device; } blocks[BLOCKS];
static char *pinned[PINNED], pageable[SIZE];
static Handle modules[DEVICES][2];
static const char *const BASIC[] = {"add_f32", "fault", NULL}, *const PROBES[] = {"copy_bytes", "echo_args", NULL};
static uint64_t state;
static int context, reaches[DEVICES];
/* The stream that has work which nothing waits for yet. Null is the default stream. */
static Handle busy;
static int is_busy;

static uint32_t draw(uint32_t bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 33) % bound;
}

static int rarely(void) { return draw(12) == 0; }
static int device(void) { return contexts[context].device; }

static int show(const char *call, int code) {
    const char *message = aclGetRecentErrMsg();
    printf("%s: %d, last %d, %s\n", call, code, aclrtGetLastError(0), message ? "message" : "silent");
    return code == 0;
}
#define TRY(call) show(#call, call)

static void show_bytes(const char *bytes, size_t size) {
    uint64_t hash = 0;
    while (size--) hash = hash * 1099511628211u + (uint8_t)*bytes++;
    printf("bytes %016llx\n", (unsigned long long)hash);
}

static void settle(void) {
    int status = -1;
    if (!is_busy) return;
    is_busy = 0;
    TRY(draw(2) ? aclrtSynchronizeStream(busy) : aclrtSynchronizeDevice());
    TRY(aclrtStreamQuery(busy, &status));
    printf("status %d\n", status);
}

/* Makes `next` wait for the busy stream, in one of four ways. */
static void hand_over(Handle next) {
    Handle event, notify;
    uint32_t way = draw(4);
    if (way == 0) return settle();
    if (way == 1) {
        OK(aclrtCreateNotify(&notify, 0));
        OK(aclrtWaitAndResetNotify(notify, next, 0));
        OK(aclrtRecordNotify(notify, busy));
        OK(aclrtDestroyNotify(notify));
        return;
    }
    OK(way == 2 ? aclrtCreateEvent(&event) : aclrtCreateEventWithFlag(&event, 1));
    if (way == 3) OK(aclrtStreamWaitEvent(next, event));
    OK(aclrtRecordEvent(event, busy));
    if (way == 2) OK(aclrtStreamWaitEvent(next, event));
    OK(aclrtDestroyEvent(event));
}

/* A stream for new work. It may be stale, or of another context. */
static Handle stream(void) {
    Slot *slot = &streams[draw(STREAMS)];
    int is_usable = slot->is_live && slot->context == context;
    if (!is_usable && slot->handle && rarely()) return slot->handle;
    Handle next = is_usable ? slot->handle : NULL;
    if (is_busy && next != busy) hand_over(next);
    is_busy = 1;
    return busy = next;
}

static int block_on(int wanted) {
    int index = draw(BLOCKS);
    while (!blocks[index].start || (wanted >= 0 && blocks[index].device != wanted)) index = (index + 1) % BLOCKS;
    return index;
}

/* A place with room for 1 KiB, aligned as a queued copy needs. */
static char *within(int block) { return blocks[block].start + 64 * draw((blocks[block].size - 1024) / 64 + 1); }

/* Kind 0 is pageable memory, 1 is pinned, and 2 is on a device. The two sides never overlap. */
static char *place(int kind, int side) {
    if (rarely() && rarely()) return NULL;
    if (kind == 0) return pageable + side * SIZE / 2 + draw(1024);
    if (kind == 1) return pinned[side] + (rarely() ? SIZE - 1 : draw(SIZE - 1024));
    int block = block_on(-1);
    if (block % 2 != side) block = 2 * blocks[block].device + side;
    return rarely() ? blocks[block].start + (blocks[block].size - 1) / 64 * 64 : within(block);
}

static void copy(void) {
    int to_kind = draw(4), from_kind = draw(4), is_async = draw(3);
    to_kind -= to_kind == 3, from_kind -= from_kind == 3;
    int side = draw(2), stated = (to_kind == 2) + 2 * (from_kind == 2);
    char *to = place(to_kind, side), *from = place(from_kind, !side);
    size_t size = rarely() ? 0 : 1 + draw(1024), room = rarely() ? size / 2 : size;
    int kind = rarely() ? (int)draw(10) : stated;
    Handle on = is_async ? stream() : NULL;
    if (!is_async) settle();
    TRY(is_async ? aclrtMemcpyAsync(to, room, from, size, kind, on) : aclrtMemcpy(to, room, from, size, kind));
}

static void fill(void) {
    char *to = place(1 + (draw(4) > 0), draw(2));
    size_t size = draw(1024), room = rarely() ? size / 2 : size;
    int value = draw(1000), is_async = draw(2);
    Handle on = is_async ? stream() : NULL;
    if (!is_async) settle();
    TRY(is_async ? aclrtMemsetAsync(to, room, value, size, on) : aclrtMemset(to, room, value, size));
}

static void inspect(void) {
    static char copied[3 * SIZE];
    int block = block_on(-1);
    settle();
    OK(aclrtMemcpy(copied, sizeof copied, blocks[block].start, blocks[block].size, TO_HOST));
    show_bytes(copied, blocks[block].size);
    show_bytes(pageable, SIZE);
    for (int index = 0; index < PINNED; index++) show_bytes(pinned[index], SIZE);
    for (int count = 0; count < 200; count++) {
        char *target = count % 2 ? pageable : pinned[draw(PINNED)];
        int at = draw(SIZE);
        target[at] = draw(256);
    }
}

static void allocate(int block, int wanted_device) {
    blocks[block].size = 1024 + draw(2 * SIZE), blocks[block].device = wanted_device;
    OK(aclrtMalloc(&blocks[block].start, blocks[block].size, draw(3)));
    OK(aclrtMemset(blocks[block].start, blocks[block].size, block, blocks[block].size));
}

/* The first two blocks of each device stay, so that each side of a copy always has one. */
static void reallocate(void) {
    int block = 2 * DEVICES + draw(BLOCKS - 2 * DEVICES);
    char *old = blocks[block].start, *base;
    size_t size = 0;
    settle();
    if (old) {
        TRY(aclrtMemGetAddressRange(old + 100, &base, &size));
        printf("range %d %zu\n", base == old, size);
        TRY(aclrtFree(old + 64));
        TRY(aclrtFree(old));
        TRY(aclrtFree(old));
        TRY(aclrtMemcpy(pageable, 8, old, 8, TO_HOST));
        TRY(aclrtMemcpy(old, 8, pageable, 8, TO_DEVICE));
    }
    size = (size_t[]){0, SIZE_MAX, (size_t)1 << 50}[draw(3)];
    TRY(aclrtMalloc(&base, size, 0));
    allocate(block, device());
}

/* Launches by one of the six paths. `data` is for a placeholder in the second word, where a path has them. */
static void launch_by(int path, int module, const char *name, uint64_t *words, int count, const char *data) {
    static uint64_t *on_device[DEVICES];
    Attribute attribute = {rarely() ? draw(12) : 1, {draw(2) + rarely()}};
    Attributes list = {&attribute, 1}, *config = draw(2) && attribute.id != 7 && attribute.id != 8 ? &list : NULL;
    uint32_t block_count = rarely() ? 0 : 1 + draw(40), size = rarely() && rarely() ? 0 : 8 * count;
    Handle function, args, parameter, placeholder = NULL, on = stream();
    OK(aclrtBinaryGetFunction(modules[rarely() ? !device() : device()][module], name, &function));
    if (path == 0) {
        char block[1024 + 64];
        Placeholder where = {8, rarely() ? 5000 : 8 * count};
        memcpy(block, words, 8 * count);
        if (data) memcpy(block + 8 * count, data, 1024), size = 8 * count + 1024;
        TRY(aclrtLaunchKernelWithHostArgs(function, block_count, on, config, block, size, &where, data != NULL));
    } else if (path == 1) {
        char *buffer;
        OK(aclrtKernelArgsInit(function, &args));
        for (int index = 0; index < count; index++)
            OK(data && index == 1 ? aclrtKernelArgsAppendPlaceHolder(args, &placeholder)
                                  : aclrtKernelArgsAppend(args, &words[index], 8, &parameter));
        if (data && TRY(aclrtKernelArgsGetPlaceHolderBuffer(args, placeholder, 1024, &buffer))) memcpy(buffer, data, 1024);
        if (!rarely()) OK(aclrtKernelArgsFinalize(args));
        TRY(aclrtLaunchKernelWithConfig(function, block_count, on, config, args, NULL));
    } else if (path == 2) {
        TRY(rtKernelLaunch(rarely() ? "unregistered" : name, block_count, words, size, NULL, on));
    } else if (path == 3) {
        if (!TRY(rtConfigureCall(block_count, NULL, on))) return;
        for (int index = count; index--;) OK(rtSetupArgument(&words[index], 8, 8 * index));
        TRY(rtLaunch(name));
    } else {
        /* The arguments reach the device through the same stream, so they must be read at the kernel's turn. */
        uint64_t **block = &on_device[device()];
        if (!*block) OK(aclrtMalloc(block, 64, 0));
        for (int index = 0; index < count; index++) TRY(aclrtValueWrite(*block + index, words[index], 0, on));
        TRY(path == 4 ? aclrtLaunchKernel(function, block_count, *block, size, on)
                      : aclrtLaunchKernelV2(function, block_count, *block, size, config, on));
    }
}

static void launch(void) {
    int path = draw(6), side = draw(2), source = reaches[device()] && draw(2) ? !device() : device();
    uint64_t to = (uintptr_t)within(2 * device() + side), from = (uintptr_t)within(2 * source + !side);
    uint64_t words[] = {to, from, 1 + draw(1024), 0};
    char data[1024];
    uint32_t kind = draw(12);
    for (size_t index = 0; index < sizeof data; index++) data[index] = (char)(index * kind + path);
    if (kind < 8) return launch_by(path, 1, PROBES[0], words, 3, kind < 3 ? data : NULL);
    if (kind < 11) return words[2] = from, words[3] = draw(256), launch_by(path, 0, BASIC[0], words, 4, NULL);
    launch_by(path, 0, BASIC[1], words, 1, NULL);
}

static void use_streams(void) {
    Slot *slot = &streams[draw(STREAMS)];
    int id = -1, priority = draw(10), flags = rarely() ? 32 + draw(2) : draw(4);
    settle();
    if (slot->is_live || (slot->handle && rarely())) {
        TRY(aclrtStreamGetId(slot->handle, &id));
        TRY(aclrtStreamGetPriority(slot->handle, &priority));
        printf("stream %d %d\n", id, priority);
        TRY(aclrtSynchronizeStreamWithTimeout(slot->handle, draw(2) ? 60000 : 0));
        if (draw(2) && TRY(draw(2) ? aclrtDestroyStream(slot->handle) : aclrtDestroyStreamForce(slot->handle))) slot->is_live = 0;
    } else if (TRY(aclrtCreateStreamWithConfig(&slot->handle, priority, flags))) {
        slot->is_live = 1, slot->context = context;
    }
}

static void use_events(void) {
    Slot *slot = &events[draw(EVENTS)], *other = &events[draw(EVENTS)];
    uint32_t action = draw(8), flags = (uint32_t[]){0xE, 0xE, 8, 4, 2, 0, 0x100}[draw(7)];
    int status = -1;
    float millis;
    if (!slot->is_live && !rarely()) {
        slot->is_live = TRY(draw(2) ? aclrtCreateEventWithFlag(&slot->handle, flags) : aclrtCreateEventExWithFlag(&slot->handle, flags));
    } else if (action < 3) {
        Handle on = stream();
        TRY(aclrtRecordEvent(slot->handle, on));
    } else if (action < 5) {
        Handle on = stream();
        TRY(aclrtStreamWaitEvent(on, slot->handle));
    } else if (action < 7) {
        TRY(aclrtSynchronizeEvent(slot->handle));
        TRY(aclrtQueryEventStatus(slot->handle, &status));
        printf("event %d\n", status);
        TRY(aclrtSynchronizeEventWithTimeout(other->handle, 60000));
        TRY(aclrtEventElapsedTime(&millis, slot->handle, other->handle));
    } else if (TRY(aclrtDestroyEvent(slot->handle))) {
        slot->is_live = 0;
    }
}

/* The first context of each device is its default one. */
static void use_contexts(void) {
    int index = draw(CONTEXTS), id = -1;
    Slot *slot = &contexts[index];
    Handle current;
    settle();
    if (slot->handle && draw(4) == 0 && TRY(aclrtDestroyContext(slot->handle))) {
        slot->is_live = 0;
        for (Slot *it = streams; it < streams + STREAMS; it++) it->is_live &= it->context != index;
        TRY(aclrtGetCurrentContext(&current));
        TRY(aclrtSynchronizeStream(NULL));
        TRY(aclrtMemcpy(pageable, 8, blocks[0].start, 8, TO_HOST));
        TRY(aclrtSetCurrentContext(slot->handle));
        slot = &contexts[index = draw(DEVICES)];
    }
    if (!slot->is_live) slot->device = draw(DEVICES), slot->is_live = TRY(aclrtCreateContext(&slot->handle, slot->device));
    TRY(aclrtSetCurrentContext(slot->handle));
    TRY(aclrtGetDevice(&id));
    printf("device %d\n", id);
    context = index;
}

static void ask(void) {
    int wanted = (int)draw(6) - 1, key = (int[]){101, 201, 601, 7}[draw(4)], numbers[3] = {0};
    int64_t value = 0;
    size_t free_bytes, total = 0;
    char text[128] = "", marker[20] = "";
    Handle function, on = stream();
    TRY(aclrtProfTrace(marker, draw(21), on));
    TRY(aclrtGetDeviceInfo(wanted, key, &value));
    TRY(rtGetDeviceInfo(wanted, 4, 2 + draw(2), &value));
    TRY(aclrtGetPhyDevIdByLogicDevId(wanted, &numbers[0]));
    TRY(rtGetLogicDevIdByUserDevId(wanted, &numbers[1]));
    TRY(aclrtDeviceCanAccessPeer(&numbers[2], device(), wanted));
    TRY(aclsysGetVersionStr(draw(2) ? "runtime" : "absent", text));
    TRY(aclrtGetMemInfo(rarely() ? 99 : (int)draw(3), &free_bytes, &total));
    TRY(aclrtBinaryGetFunction(modules[0][0], draw(2) ? "nop" : "absent", &function));
    TRY(aclrtBinaryGetFunctionByEntry(modules[0][0], 77, &function));
    TRY(aclrtBinaryLoadFromData(pageable, draw(100), NULL, &function));
    TRY(aclrtSetGroup(0));
    printf("%lld %d %d %d %s %zu\n", (long long)value, numbers[0], numbers[1], numbers[2], text, total);
    settle();
    reaches[device()] = draw(3) > 0;
    TRY(reaches[device()] ? aclrtDeviceEnablePeerAccess(!device(), 0) : aclrtDeviceDisablePeerAccess(!device()));
}

int main(int count, char **arguments) {
    void (*const actions[])(void) = {copy, copy, copy, copy, copy, fill, launch, launch, launch, launch, inspect,
                                     reallocate, use_streams, use_streams, use_events, use_events, use_contexts, ask};
    EXPECT(3, count);
    state = strtoull(arguments[1], NULL, 10);
    register_kernels("basic.o", BASIC), register_kernels("probes.o", PROBES);
    TRY(aclrtMalloc(&blocks[0].start, 8, 0));
    TRY(aclInit("absent.json"));
    OK(aclInit(NULL));
    TRY(aclInit(NULL));
    for (context = 0; context < DEVICES; context++) {
        OK(aclrtSetDevice(context));
        contexts[context] = (Slot){NULL, 1, context, context};
        OK(aclrtGetCurrentContext(&contexts[context].handle));
        OK(aclrtBinaryLoadFromFile("basic.o", NULL, &modules[context][0]));
        OK(aclrtBinaryLoadFromFile("probes.o", NULL, &modules[context][1]));
        OK(aclrtMallocHost(&pinned[context], SIZE));
        memset(pinned[context], 0, SIZE);
        allocate(2 * context, context), allocate(2 * context + 1, context);
    }
    context--;
    for (int steps = atoi(arguments[2]); steps--;) actions[draw(sizeof actions / sizeof *actions)]();
    inspect();
    /* What a reset leaves of each kind of object. */
    TRY(draw(2) ? aclrtResetDevice(0) : aclrtResetDeviceForce(0));
    TRY(aclrtResetDevice(0));
    for (int index = 0; index < EVENTS; index++) TRY(aclrtSynchronizeEvent(events[index].handle));
    for (int index = 0; index < CONTEXTS; index++) TRY(aclrtSetCurrentContext(contexts[index].handle));
    for (int index = 0; index < STREAMS; index++) TRY(aclrtSynchronizeStream(streams[index].handle));
    for (int index = 0; index < BLOCKS; index++) TRY(aclrtFree(blocks[index].start));
    for (int index = 0; index < DEVICES; index++) TRY(aclrtFreeHost(pinned[index])), TRY(aclrtBinaryUnLoad(modules[index][0]));
    TRY(aclFinalize());
    TRY(aclFinalize());
    return 0;
}
