/* The part of CANN's interface that the test programs use, and helpers that they share. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void *Handle;
typedef struct { uint32_t id, value[4]; } Attribute;
typedef struct { Attribute *list; size_t count; } Attributes;
typedef struct { uint32_t address_at, data_at; } Placeholder;
typedef struct { uint32_t magic, version; const void *data; uint64_t size; } DevBinary;
enum { HOST_TO_HOST, TO_DEVICE, TO_HOST, ON_DEVICE, BY_POINTERS };

const char *aclGetRecentErrMsg(void), *aclrtGetSocName(void);
int aclInit(const char *), aclFinalize(void), aclrtGetLastError(int), aclrtGetDeviceCount(uint32_t *);
int aclrtSetDevice(int), aclrtResetDevice(int), aclrtResetDeviceForce(int), aclrtGetDevice(int *);
int aclrtGetLogicDevIdByUserDevId(int, int *), aclrtGetPhyDevIdByLogicDevId(int, int *);
int rtGetLogicDevIdByUserDevId(int, int *), rtDeviceGetBareTgid(uint32_t *);
int rtGetDeviceInfo(uint32_t, int, int, int64_t *), aclrtGetDeviceInfo(uint32_t, int, int64_t *);
int aclrtGetVersion(int *, int *, int *), aclsysGetVersionStr(const char *, char *);
int aclrtDeviceCanAccessPeer(int *, int, int), aclrtDeviceEnablePeerAccess(int, uint32_t);
int aclrtDeviceDisablePeerAccess(int), aclrtSynchronizeDevice(void);
int aclrtCreateContext(Handle *, int), aclrtDestroyContext(Handle);
int aclrtSetCurrentContext(Handle), aclrtGetCurrentContext(Handle *);
int aclrtCreateStream(Handle *), aclrtCreateStreamWithConfig(Handle *, uint32_t, uint32_t);
int aclrtDestroyStream(Handle), aclrtDestroyStreamForce(Handle), aclrtStreamAbort(Handle);
int aclrtSynchronizeStream(Handle), aclrtSynchronizeStreamWithTimeout(Handle, int);
int aclrtStreamQuery(Handle, int *), aclrtStreamGetId(Handle, int *), aclrtStreamGetPriority(Handle, int *);
int aclrtSetStreamFailureMode(Handle, uint64_t), aclrtProfTrace(void *, int, Handle);
int aclrtMalloc(void *, size_t, int), aclrtFree(void *), aclrtMallocHost(void *, size_t), aclrtFreeHost(void *);
int aclrtGetMemInfo(int, size_t *, size_t *), aclrtMemGetAddressRange(void *, void *, size_t *);
int aclrtMemcpy(void *, size_t, const void *, size_t, int), aclrtMemset(void *, size_t, int, size_t);
int aclrtMemcpyAsync(void *, size_t, const void *, size_t, int, Handle);
int aclrtMemsetAsync(void *, size_t, int, size_t, Handle);
int aclrtCreateEvent(Handle *), aclrtCreateEventWithFlag(Handle *, uint32_t);
int aclrtCreateEventExWithFlag(Handle *, uint32_t), aclrtDestroyEvent(Handle);
int aclrtRecordEvent(Handle, Handle), aclrtResetEvent(Handle, Handle), aclrtStreamWaitEvent(Handle, Handle);
int aclrtQueryEventStatus(Handle, int *), aclrtSynchronizeEvent(Handle);
int aclrtSynchronizeEventWithTimeout(Handle, int), aclrtEventElapsedTime(float *, Handle, Handle);
int aclrtCreateNotify(Handle *, uint64_t), aclrtDestroyNotify(Handle), aclrtRecordNotify(Handle, Handle);
int aclrtWaitAndResetNotify(Handle, Handle, uint32_t);
int aclrtValueWrite(void *, uint64_t, uint32_t, Handle), aclrtValueWait(void *, uint64_t, uint32_t, Handle);
int aclrtBinaryLoadFromFile(const char *, void *, Handle *), aclrtBinaryUnLoad(Handle);
int aclrtBinaryLoadFromData(const void *, size_t, void *, Handle *);
int aclrtBinaryGetFunction(Handle, const char *, Handle *);
int aclrtBinaryGetFunctionByEntry(Handle, uint64_t, Handle *);
int aclrtLaunchKernel(Handle, uint32_t, const void *, size_t, Handle);
int aclrtLaunchKernelV2(Handle, uint32_t, const void *, size_t, Attributes *, Handle);
int aclrtLaunchKernelWithConfig(Handle, uint32_t, Handle, Attributes *, Handle, void *);
int aclrtLaunchKernelWithHostArgs(Handle, uint32_t, Handle, Attributes *, void *, size_t, Placeholder *, size_t);
int aclrtKernelArgsInit(Handle, Handle *), aclrtKernelArgsFinalize(Handle);
int aclrtKernelArgsAppend(Handle, void *, size_t, Handle *), aclrtKernelArgsAppendPlaceHolder(Handle, Handle *);
int aclrtKernelArgsGetPlaceHolderBuffer(Handle, Handle, size_t, void *);
int rtDevBinaryRegister(const DevBinary *, Handle *), rtDevBinaryUnRegister(Handle);
int rtFunctionRegister(Handle, const void *, const char *, const void *, uint32_t);
int rtKernelLaunch(const void *, uint32_t, void *, uint32_t, void *, Handle);
int rtConfigureCall(uint32_t, void *, Handle), rtSetupArgument(const void *, uint32_t, uint32_t);
int rtLaunch(const void *), rtGetC2cCtrlAddr(uint64_t *, uint32_t *);
int aclrtSetGroup(int), aclrtGetGroupCount(uint32_t *), aclrtGetAllGroupInfo(Handle), aclrtDestroyGroupInfo(Handle);
int aclrtGetGroupInfoDetail(Handle, int, int, void *, size_t, size_t *);
int rtSetGroup(int), rtGetGroupCount(uint32_t *), rtGetGroupInfo(int, void *, uint32_t);
Handle aclrtCreateGroupInfo(void);

#define EXPECT(wanted, value)                                                                      \
    do {                                                                                           \
        long long got = (value);                                                                   \
        if (got != (wanted)) {                                                                     \
            const char *message = aclGetRecentErrMsg();                                            \
            printf("line %d: %s is %lld: %s\n", __LINE__, #value, got, message ? message : "");    \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) EXPECT(0, call)

/* Registers an object with no device, as a compiled program does before `main`. Each name is its own stub. */
static inline void register_kernels(const char *path, const char *const *names) {
    DevBinary binary = {0x43554245, 0, malloc(1 << 20), 0};
    FILE *file = fopen(path, "rb");
    Handle module;
    binary.size = fread((void *)binary.data, 1, 1 << 20, file);
    fclose(file);
    OK(rtDevBinaryRegister(&binary, &module));
    for (; *names; names++) OK(rtFunctionRegister(module, *names, *names, *names, 0));
}
