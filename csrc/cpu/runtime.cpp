#include "cpu/runtime.h"

#include <cstdlib>
#include <cstring>
#include <new>

namespace svi::cpu {

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef SVI_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", kernels_avx512, adafvf_avx512});
    }
    sets.push_back({"avx2", kernels_avx2, adafvf_avx2});
  }
#endif
#ifdef __ARM_NEON
  sets.push_back({"neon", kernels_baseline, adafvf_baseline});
#else
  sets.push_back({"baseline", kernels_baseline, adafvf_baseline});
#endif
  return sets;
}

void* allocate_zeroed(size_t bytes) {
  constexpr size_t kLine = 64;
  const size_t whole_lines = (bytes / kLine + 1) * kLine;
  void* data = std::aligned_alloc(kLine, whole_lines);
  if (!data) throw std::bad_alloc();
  return std::memset(data, 0, whole_lines);
}

}  // namespace svi::cpu
