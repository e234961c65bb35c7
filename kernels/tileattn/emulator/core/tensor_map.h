// A CUtensorMap as the emulator lays it out. Both the host (libcuda.c) and a kernel (tma.c) can fill one.
#pragma once

#include <stdint.h>

// Axis 0 is the contiguous one.
typedef struct {
    uint64_t address;
    uint64_t reserved;  // Triton clears a bit here, to avoid a fault of the driver
    uint64_t strides[4];  // in bytes, of axes 1 and up
    uint32_t shape[5], box[5], steps[5];
    uint8_t last_axis, type, interleave, swizzle, fills_nan;  // the type is a CUtensorMapDataType
} TensorMap;

static const uint8_t ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};

// Which rule of cuTensorMapEncodeTiled the map breaks, or null.
static inline const char *tensor_map_fault(const TensorMap *map) {
    if (map->last_axis > 4) return "a tensor map has from 1 to 5 axes";
    if (map->type >= sizeof ELEMENT_BYTES) return "the tensor map's element type is unknown";
    if (map->swizzle > 3) return "the tensor map's swizzle is unknown";
    if (map->address % 16) return "a tensor map's address must be a multiple of 16";
    for (int axis = 0; axis <= map->last_axis; axis++) {
        if (!map->shape[axis]) return "a tensor map's axes must not be empty";
        if (map->box[axis] - 1 >= 256) return "a tensor map's box has from 1 to 256 elements on each axis";
        if (axis && (map->strides[axis - 1] % 16 || map->strides[axis - 1] >> 40))
            return "a tensor map's strides must be multiples of 16 bytes, and under 2^40";
    }
    uint32_t row = map->box[0] * ELEMENT_BYTES[map->type];
    if (row % 16) return "a row of a tensor map's box must be a multiple of 16 bytes";
    if (map->swizzle && row > 16u << map->swizzle) return "a row of a tensor map's box must fit its swizzle";
    return 0;
}
