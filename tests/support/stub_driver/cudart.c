// CUDA's runtime, as far as TensorFlow asks it about the card.
#include <cuda_runtime_api.h>

#include "t4.h"

#define GIVE(place, ...) { *(place) = __VA_ARGS__; return cudaSuccess; }

const char *cudaGetErrorString(cudaError_t error) { return "an error of the stub driver"; }
cudaError_t cudaDriverGetVersion(int *version) GIVE(version, CUDA_12_9)
cudaError_t cudaRuntimeGetVersion(int *version) GIVE(version, CUDA_12_9)
cudaError_t cudaGetDeviceCount(int *count) GIVE(count, 1)
cudaError_t cudaGetDevice(int *card) GIVE(card, 0)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *facts, int card) GIVE(facts, (struct cudaDeviceProp){
  .name = NAME, .major = MAJOR, .minor = MINOR, .totalGlobalMem = CUDA_BYTES, .warpSize = WARP,
  .multiProcessorCount = PROCESSORS, .maxThreadsPerBlock = THREADS, .maxThreadsPerMultiProcessor = THREADS,
  .sharedMemPerBlock = SHARED_BYTES, .clockRate = 1590000, .memoryClockRate = 5001000, .memoryBusWidth = 256,
})
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int card) GIVE(value, THREADS)
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *facts, const void *kernel)
  GIVE(facts, (struct cudaFuncAttributes){.maxThreadsPerBlock = THREADS, .ptxVersion = 10 * MAJOR})
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
  int *blocks, const void *kernel, int threads, size_t shared, unsigned flags) GIVE(blocks, 1)
