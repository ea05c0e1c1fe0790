// The elementwise activations. Comparisons face the way that gives torch's result for NaN.
#pragma once

#include <cmath>

#include "cuda/device.h"
#include "cuda/interface.h"

namespace svi::cuda {

// One copy for all kernels: inlined for each element, these formulas would dwarf the sums.
template <class S>
SVI_DEVICE_OUTLINED S activate_outlined(Activation activation, S z) {
  const auto normal_cdf = [z] { return std::erfc(z * S(-0.70710678118654752)) / 2; };
  switch (activation) {
    case Activation::kLeakyRelu:
      return z > 0 ? z : S(0.01) * z;
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-z));
    case Activation::kTanh:
      return std::tanh(z);
    case Activation::kSoftplus:  // linear above 20, as in torch
      return z > 20 ? z : std::log1p(std::exp(z));
    case Activation::kElu:
      return z > 0 ? z : std::expm1(z);
    case Activation::kGelu:
      return z * normal_cdf();
    case Activation::kSilu:
      return z / (1 + std::exp(-z));
    case Activation::kProbit:
      return normal_cdf();
    case Activation::kNone:
    case Activation::kRelu:
      break;
  }
  return z;
}

template <class S, int kCount>
SVI_DEVICE void activate(Activation activation, S (&z)[kCount]) {
  if (activation == Activation::kRelu) {
    SVI_UNROLL
    for (int i = 0; i < kCount; ++i) z[i] = z[i] < 0 ? 0 : z[i];
  } else if (activation != Activation::kNone) {
    SVI_UNROLL
    for (int i = 0; i < kCount; ++i) z[i] = activate_outlined(activation, z[i]);
  }
}

}  // namespace svi::cuda
