/* Stands in for libcuda. It runs nothing: it holds tensor maps to the driver's rules and shows launches to Python. */
#include <cuda.h>

void (*on_launch)(CUfunction function, unsigned programs, void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    if (on_launch) on_launch(function, config->gridDimX, parameters);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    static size_t count;
    *function = (CUfunction)++count;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) { *value = 1024; return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) { *value = 232448; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return CUDA_SUCCESS; }

/* For the 16-bit tensors that we describe. */
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *shape,
    const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    int bad = (size_t)address % 16 || rank > 5 || 2 * box[0] % 16 || (swizzle && 2 * box[0] > 16u << swizzle);
    for (cuuint32_t axis = 0; axis < rank; axis++) {
        bad |= !shape[axis] || shape[axis] > 1ul << 32 || !box[axis] || box[axis] > 256;
        bad |= axis && (strides[axis - 1] % 16 || strides[axis - 1] >= 1ul << 40);
    }
    return bad ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
