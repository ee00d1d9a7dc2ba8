"""The variables that every replica starts with."""

from deployments import ray_private

# glibc would hand the buffers of each image and call back to the system, and fault them in again for
# the next. These are the values that it settles on by itself once it has freed a large block.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20)}

REPLICA_ENVIRONMENT = ray_private.FAST_REPLICA_ENVIRONMENT | _KEEP_FREED_MEMORY
