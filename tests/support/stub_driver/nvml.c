// The management library, which `nvidia-smi` and tagserve ask.
#include <nvml.h>

#include "t4.h"

#define GIVE(place, ...) { *(place) = __VA_ARGS__; return NVML_SUCCESS; }
#define SAY(place, text) { strcpy(place, text); return NVML_SUCCESS; }

nvmlReturn_t nvmlInit(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t error) { return "an error of the stub driver"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) SAY(version, "575.51.03")

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) GIVE(count, 1)
nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned number, nvmlDevice_t *card) {
  return number ? NVML_ERROR_INVALID_ARGUMENT : NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *id, nvmlDevice_t *card) { return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t card, char *name, unsigned size) SAY(name, NAME)
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t card, char *uuid, unsigned size) SAY(uuid, "GPU-57ab")
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t card, int *major, int *minor) {
  *major = MAJOR;
  GIVE(minor, MINOR)
}
nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t card, unsigned *generation) GIVE(generation, 3)
nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t card, unsigned *lanes) GIVE(lanes, 16)
nvmlReturn_t nvmlDeviceGetPcieSpeed(nvmlDevice_t card, unsigned *megabits) GIVE(megabits, 8000)

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t card, nvmlMemory_t *memory) GIVE(memory, (nvmlMemory_t){
  .total = BOARD_BYTES, .free = CUDA_BYTES - used_by_others(), .used = BOARD_BYTES - CUDA_BYTES + used_by_others(),
})
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t card, nvmlMemory_v2_t *memory) GIVE(memory, (nvmlMemory_v2_t){
  .total = BOARD_BYTES, .reserved = BOARD_BYTES - CUDA_BYTES, .free = CUDA_BYTES - used_by_others(),
  .used = used_by_others(),
})
