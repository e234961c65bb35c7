// Goes ahead of the source of Triton's launcher, and takes the place of the CUDA driver there. No library is loaded
// under libcuda's name, so PyTorch and a real card in the same process are not disturbed.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <string.h>

#include "cuda.h"

static const char *last_refusal = "the emulator does not have this function of the CUDA driver";

// A function's handle is the address of the Python callback that emulates it.
static CUresult launch_kernel(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    ((void (*)(const unsigned *, void **))function)(&config->gridDimX, parameters);
    return CUDA_SUCCESS;
}

static CUresult encode_tiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address,
                             const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                             const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                             CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    TensorMap map = {.address = (uint64_t)address,
                     .last_axis = rank - 1,
                     .type = type,
                     .interleave = interleave,
                     .swizzle = swizzle,
                     .fills_nan = fill};
    for (unsigned axis = 0; axis < rank && axis < 5; axis++) {
        map.shape[axis] = shape[axis], map.box[axis] = box[axis], map.steps[axis] = steps[axis];
        if (axis) map.strides[axis - 1] = strides[axis - 1];
    }
    memcpy(memset(out, 0, sizeof *out), &map, sizeof map);
    const char *fault = tensor_map_fault(&map);
    if (fault) last_refusal = fault;
    return fault ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// The map stays empty, and the instruction that would use it is reported as unsupported.
static CUresult encode_im2col(CUtensorMap *out) { return memset(out, 0, sizeof *out), CUDA_SUCCESS; }

static void *find_function(const char *name) {
    if (!strcmp(name, "cuLaunchKernelEx")) return launch_kernel;
    if (!strcmp(name, "cuTensorMapEncodeTiled")) return encode_tiled;
    return strcmp(name, "cuTensorMapEncodeIm2col") ? NULL : encode_im2col;
}

#define dlopen(...) ((void *)1)
#define dlclose(...)
#define dlerror() ((char *)NULL)
#define dlsym(library, name) find_function(name)

#define cuGetErrorString(error, text) (*(text) = last_refusal, CUDA_SUCCESS)
#define cuCtxGetCurrent(context) (*(context) = (CUcontext)1, CUDA_SUCCESS)
#define cuDriverGetVersion(version) (*(version) = CUDA_VERSION, CUDA_SUCCESS)
#define cuPointerGetAttribute(value, which, pointer) (*(CUdeviceptr *)(value) = (pointer), CUDA_SUCCESS)
