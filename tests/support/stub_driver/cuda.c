// The driver. The card's memory is this process's, and is only taken once it is written to.
#include <cuda.h>
#include <sys/mman.h>

#include "t4.h"

#define PAGE (2 * MB)
#define GIVE(place, value) { *(place) = (value); return CUDA_SUCCESS; }

static __thread CUcontext current;
static size_t taken;

static void *handle(void) { return malloc(1); }
static size_t free_bytes(void) { return CUDA_BYTES - used_by_others() - taken; }

static void *addresses(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
  return start + PAGE - (size_t)start % PAGE;
}

static CUresult take(size_t bytes) {
  if (bytes > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  taken += bytes;
  return CUDA_SUCCESS;
}

static CUresult copy(void *to, const void *from, size_t bytes) {
  memcpy(to, from, bytes);
  return CUDA_SUCCESS;
}

static int attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return MAJOR;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return MINOR;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return PROCESSORS;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return WARP;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X ... CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return THREADS;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X ... CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return SHARED_BYTES;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return !getenv("STUB_NO_VMM");
    default: return 0;
  }
}

CUresult cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name)
  GIVE(name, error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_NO_DEVICE")
CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }
CUresult cuDriverGetVersion(int *version) GIVE(version, CUDA_12_9)

CUresult cuDeviceGetCount(int *count) GIVE(count, 1)
CUresult cuDeviceGet(CUdevice *card, int number) GIVE(card, 0)
CUresult cuDeviceGetName(char *name, int size, CUdevice card) { return copy(name, NAME, sizeof NAME); }
CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice card) { return copy(id, "0000:01:00.0", 13); }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice card) GIVE(bytes, CUDA_BYTES)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice card) GIVE(value, attribute(which))

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned *flags, int *active) GIVE(flags, *active = 0)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice card) GIVE(context, (CUcontext)&taken)
CUresult cuCtxGetCurrent(CUcontext *context) GIVE(context, current)
CUresult cuCtxSetCurrent(CUcontext context) GIVE(&current, context)
CUresult cuCtxGetDevice(CUdevice *card) GIVE(card, 0)
CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) GIVE(least, *greatest = 0)

CUresult cuMemGetInfo(size_t *left, size_t *total) {
  *total = CUDA_BYTES;
  GIVE(left, free_bytes())
}
CUresult cuMemAlloc(CUdeviceptr *start, size_t bytes) {
  *start = (CUdeviceptr)addresses(bytes);
  return take(bytes);
}
CUresult cuMemCreate(CUmemGenericAllocationHandle *block, size_t bytes, const CUmemAllocationProp *kind,
                     unsigned long long flags) {
  *block = (size_t)handle();
  return take(bytes);
}
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) GIVE(start, (CUdeviceptr)addresses(bytes))
CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags flags) GIVE(bytes, PAGE)
CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned flags) GIVE(start, addresses(bytes))

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  return copy((void *)to, from, bytes);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(to, (void *)from, bytes);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy((void *)to, (void *)from, bytes);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) GIVE(stream, handle())
CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) GIVE(stream, handle())
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
  GIVE(status, CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuEventCreate(CUevent *event, unsigned flags) GIVE(event, handle())
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
  function(data);
  return CUDA_SUCCESS;
}
