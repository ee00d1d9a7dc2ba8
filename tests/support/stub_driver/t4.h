// What a Tesla T4 says of itself.
#include <stdlib.h>
#include <string.h>

#define MB (1ul << 20)
#define NAME "Tesla T4"
#define CUDA_12_9 12090
#define BOARD_BYTES (15360 * MB)
#define CUDA_BYTES (14912 * MB)

enum { MAJOR = 7, MINOR = 5, PROCESSORS = 40, THREADS = 1024, WARP = 32, SHARED_BYTES = 49152 };

static size_t used_by_others(void) {
  const char *megabytes = getenv("STUB_USED_MB");
  return megabytes ? atol(megabytes) * MB : 0;
}
