// Elementary functions on vectors, over the ranges that the activations need. NaN passes through.
// Floats use polynomials good to a few units in the last place; doubles call the C library.
#pragma once

#include "cpu/simd.h"

namespace svi::cpu {
namespace {

template <class V>
SVI_INLINE V magnitude(V x) {
  return x < 0 ? -x : x;
}

// Coefficients from the highest power down.
template <class... Rest>
SVI_INLINE Floats polynomial(Floats x, float leading, Rest... rest) {
  Floats sum = splat<Floats>(leading);
  ((sum = sum * x + rest), ...);
  return sum;
}

// exp(x) = power * (1 + excess), for x <= 0.
struct Exponential {
  Floats power, excess;
};

SVI_INLINE Exponential split_exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLog2High = 0x1.63p-1f, kLog2Low = -2.12194440e-4f;
  const auto underflows = x < -87.3f;
  x = underflows ? Floats{} : x;
  const Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Floats r = x - n * kLog2High - n * kLog2Low;  // |r| <= ln(2) / 2
  const Floats power = bit_cast<Floats>((bit_cast<Words>(rounded) + 127) << 23);
  const Floats taylor = polynomial(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f);
  return {underflows ? Floats{} : power, r + r * r * taylor};
}

SVI_INLINE Floats exp_nonpositive(Floats x) {
  const Exponential e = split_exponential(x);
  return e.power * e.excess + e.power;
}

SVI_INLINE Floats expm1_nonpositive(Floats x) {
  const Exponential e = split_exponential(x);
  return e.power * e.excess + (e.power - 1);
}

// For x in [0, 1], as 2 atanh(x / (2 + x)).
SVI_INLINE Floats log1p_unit(Floats x) {
  const Floats s = x / (2 + x);
  return s * polynomial(s * s, 2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2.f);
}

SVI_INLINE Floats normal_cdf(Floats z) {
  // A least-squares fit of Phi(-|z|) exp(z^2 / 2) / t, within 2e-7 until the exponential
  // underflows.
  const Floats t = 1 / (1 + 0.3f * magnitude(z));
  const Floats fit = polynomial(t, 0.0365226418f, -0.160630867f, 0.212074324f, -0.0587759279f,
                                0.131164148f, 0.0991519988f, 0.12087182f, 0.119621865f);
  const Floats lower = exp_nonpositive(-0.5f * z * z) * t * fit;
  return z > 0 ? 1 - lower : lower;
}

template <class Function>
SVI_INLINE Doubles each_lane(Doubles x, Function function) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = function(x[lane]);
  return x;
}

inline Doubles exp_nonpositive(Doubles x) {
  return each_lane(x, [](double v) { return __builtin_exp(v); });
}

inline Doubles expm1_nonpositive(Doubles x) {
  return each_lane(x, [](double v) { return __builtin_expm1(v); });
}

inline Doubles log1p_unit(Doubles x) {
  return each_lane(x, [](double v) { return __builtin_log1p(v); });
}

inline Doubles normal_cdf(Doubles z) {
  return each_lane(z, [](double v) { return __builtin_erfc(-0.70710678118654752 * v) / 2; });
}

}  // namespace
}  // namespace svi::cpu
