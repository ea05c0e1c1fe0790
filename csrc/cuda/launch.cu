// The interface on a GPU: all that speaks to the CUDA runtime.
#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/dispatch.h"

namespace svi::cuda {

// Left to itself, ptxas aims for 32 registers, and spills to get there. This allows it 80.
constexpr int kResidentBlocks = 6;

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    run(const Aggregation job, const Geometry geometry) {
  Kernel::run(job, geometry.place(blockIdx, threadIdx));
}

// Also clears the error, so that a later launch doesn't take the blame. Empty without one.
static std::string take_error() {
  const cudaError_t error = cudaGetLastError();
  if (error == cudaSuccess) return "";
  return std::string(cudaGetErrorString(error)) + " (" + cudaGetErrorName(error) + ")";
}

void aggregate(const Aggregation& job, void* stream) {
  dispatch(job, [&](auto kernel, const Geometry& geometry) {
    run<decltype(kernel)>
        <<<geometry.grid, geometry.block, 0, static_cast<cudaStream_t>(stream)>>>(job, geometry);
    const std::string error = take_error();
    if (!error.empty()) throw std::runtime_error("the CUDA aggregation did not launch: " + error);
  });
}

std::string unsupported() {
  // This loads a kernel, so it fails for an old driver, an old card and PTX that is too new alike.
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, run<SumSegments<float, true>>);
  return take_error();
}

std::string build_summary() {
  std::string summary = "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                        std::to_string(CUDART_VERSION % 1000 / 10);
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    summary += ", sm_" + std::to_string(architecture / 10);
  }
  return summary;
}

}  // namespace svi::cuda
