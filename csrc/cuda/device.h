// Marks device code. To a host compiler it is plain C++, which is how tests run it with no GPU.
#pragma once

#ifdef __CUDACC__
#define SVI_DEVICE __device__ __forceinline__
#define SVI_UNROLL _Pragma("unroll")
#define SVI_NO_UNROLL _Pragma("unroll 1")
#else
#define SVI_DEVICE inline
#define SVI_UNROLL
#define SVI_NO_UNROLL
#endif
