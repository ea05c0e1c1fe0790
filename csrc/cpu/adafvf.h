// AdaFVF's step over many tensors. svi_ext/_backends/adafvf/reference.py says what it computes, and
// operands.py beside it lays out these structures. Nothing here checks its arguments.
#pragma once

#include "cpu/kernels.h"

namespace svi::cpu {

struct BetaPair {
  double a, c;
};

struct AdaFvfScalars {
  double kappa, alpha;
  BetaPair pairs[3];  // w1, w2 and the stability
};

// Contiguous arrays of `size` elements. mu and beta hold double for float64, and float otherwise.
struct AdaFvfTensor {
  void* parameter;
  const void* grad;
  void *mu, *beta;
  AdaFvfScalars* scalars;
  int64_t* skipped;
  int64_t size;
};

struct AdaFvfSettings {
  double lr, kept, alpha0, beta0, surprise_limit;
  double stability_decay, tolerance, max_iterations;
  BetaPair priors[3];
};

using AdaFvfStep = void(Dtype dtype, const AdaFvfTensor* tensors, int64_t count,
                        const AdaFvfSettings& settings, bool exact, int threads);

// adafvf.cpp defines one of these each time that it is compiled.
AdaFvfStep adafvf_baseline, adafvf_avx2, adafvf_avx512;

}  // namespace svi::cpu
