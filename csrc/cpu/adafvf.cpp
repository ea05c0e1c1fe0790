// Compiled once for each instruction set, as the function SVI_ADAFVF. As in kernels.cpp, all that
// this file includes must have internal linkage.
//
// A step has three stages: sweep chunks for partial sums, fit each tensor's scalars, update chunks.
#include "cpu/adafvf.h"

#include "cpu/beta_update.h"
#include "cpu/elementary.h"
#include "cpu/parallel.h"

namespace svi::cpu {
namespace {

// Sums move from vector lanes to doubles this often, which keeps float32 within 1e-5 at worst.
constexpr int64_t kRunElements = 2048;
// Fitting a tensor's scalars takes about as long as updating this many elements.
constexpr int64_t kElementsPerFit = 2048;

enum Term { kLogQ, kS, kSP, kP1, kP2, kP3, kQ, kTerms };
struct Terms {
  double of[kTerms];
};

// The share of the old mean in the new one, and the variance's decay.
struct Decays {
  double retention, w2;
};

struct Progress {
  int64_t first_chunk, chunks;
  Decays decays;  // where the first sweep is taken, and after the fit those to apply
  bool usable;
};

struct Chunk {
  int64_t tensor, begin, size;
  Terms sums;
};

SVI_INLINE Floats log1p_nonnegative(Floats x) {
  // 1 + x = 2^n m, with m between sqrt(1/2) and sqrt(2).
  const Words bits = bit_cast<Words>(1 + x);
  const Ints n = bit_cast<Ints>(bits - 0x3f3504f3) >> 23;
  const Floats m = bit_cast<Floats>(bits - (bit_cast<Words>(n) << 23));
  return __builtin_convertvector(n, Floats) * 0.693147181f + log1p_unit(n == 0 ? x : m - 1);
}

SVI_INLINE Doubles log1p_nonnegative(Doubles x) { return log1p_unit(x); }

template <class V>
SVI_INLINE V square_root(V x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(x[0]) == 4) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  if constexpr (sizeof(x[0]) == 4) return _mm256_sqrt_ps(x);
#endif
  for (size_t lane = 0; lane < sizeof(V) / sizeof(x[0]); ++lane) {
    x[lane] = sizeof(x[0]) == 4 ? __builtin_sqrtf(x[lane]) : __builtin_sqrt(x[lane]);
  }
  return x;
}

template <class T>
void sweep(const AdaFvfTensor& tensor, Decays decays, Sum<T> beta0, Chunk& chunk) {
  using S = Sum<T>;
  const S half_retention = decays.retention / 2, w2 = decays.w2;
  Terms total{};
  for (int64_t run = 0; run < chunk.size; run += kRunElements) {
    const T* grad = static_cast<const T*>(tensor.grad) + chunk.begin + run;
    const S* mu = static_cast<const S*>(tensor.mu) + chunk.begin + run;
    const S* beta = static_cast<const S*>(tensor.beta) + chunk.begin + run;
    Vec<T> sums[kTerms] = {};
    for_vectors<T>(min(kRunElements, chunk.size - run), [&](int64_t i, auto count) {
      const Vec<T> gap = load_streamed(grad + i, count) - load_streamed(mu + i, count);
      const Vec<T> old = load_streamed(beta + i, count);
      // beta is positive, so 0 marks a lane past the end, which must add nothing.
      const Vec<T> learnt = old == 0 ? Vec<T>{} : w2 * (old - beta0);
      const Vec<T> inverse = 1 / (beta0 + learnt), p = learnt * inverse;
      const Vec<T> q = half_retention * (gap * gap) * inverse, s = q / (1 + q);
      sums[kLogQ] += log1p_nonnegative(q);
      sums[kS] += s;
      sums[kSP] += s * p;
      sums[kP1] += p;
      sums[kP2] += p * p;
      sums[kP3] += p * p * p;
      sums[kQ] += q;
    });
    for (int term = 0; term < kTerms; ++term) total.of[term] += sum_lanes(sums[term]);
  }
  chunk.sums = total;
}

template <class T>
void update(const AdaFvfTensor& tensor, Decays decays, const AdaFvfSettings& settings,
            const Chunk& chunk) {
  using S = Sum<T>;
  T* parameter = static_cast<T*>(tensor.parameter) + chunk.begin;
  const T* grad = static_cast<const T*>(tensor.grad) + chunk.begin;
  S* mu = static_cast<S*>(tensor.mu) + chunk.begin;
  S* beta = static_cast<S*>(tensor.beta) + chunk.begin;
  const double kappa = tensor.scalars->kappa, alpha = tensor.scalars->alpha;
  const S retention = decays.retention, w2 = decays.w2, gain = 1 / kappa;
  const S to_variance = (1 + 1 / kappa) / (alpha - 1);
  const S beta0 = settings.beta0, lr = settings.lr, kept = settings.kept;
  const Vec<T> limit = Vec<T>{} + static_cast<S>(settings.surprise_limit);
  for_vectors<T>(chunk.size, [=](int64_t i, auto count) {
    const Vec<T> g = load_streamed(grad + i, count), old_mu = load_streamed(mu + i, count);
    const Vec<T> mixed = beta0 + w2 * (load_streamed(beta + i, count) - beta0);
    const Vec<T> grown = mixed + retention / 2 * ((g - old_mu) * (g - old_mu));
    const Vec<T> new_beta = grown < limit ? grown : limit;
    const Vec<T> new_mu = retention * old_mu + gain * g;
    const Vec<T> direction = new_mu / square_root(new_mu * new_mu + to_variance * new_beta);
    store(parameter + i, kept * load_streamed(parameter + i, count) - lr * direction, count);
    store(mu + i, new_mu, count);
    store(beta + i, new_beta, count);
  });
}

Decays decays_at(double kappa, double w1, double w2) {
  return {w1 * w2 * kappa / (w1 * w2 * kappa + 1), w2};
}

Terms mean_terms(const Chunk* chunks, int64_t count, int64_t size) {
  Terms means{};
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    for (int term = 0; term < kTerms; ++term) means.of[term] += chunks[chunk].sums.of[term];
  }
  for (double& sum : means.of) sum /= size;
  return means;
}

Terms extrapolate(Terms means, Decays from, Decays to) {
  double* of = means.of;
  if (!(of[kS] > 0)) return means;
  const double v = __builtin_fmax(of[kQ] / of[kS] - 1, 1e-12);
  const double k = to.retention / from.retention * __builtin_pow(from.w2 / to.w2, of[kSP] / of[kS]);
  const double j = k * (1 + v) / (1 + k * v);
  of[kLogQ] *= __builtin_log1p(k * v) / __builtin_log1p(v);
  of[kS] *= j;
  of[kSP] *= j;
  return means;
}

void weigh(const Terms& means, double w1, double w2, const AdaFvfScalars& old, double alpha0,
           Derivatives* evidence) {
  const double* of = means.of;
  const double d_alpha = old.alpha - alpha0, mixed = alpha0 + w2 * d_alpha, alpha = mixed + 0.5;
  const Derivatives r = remainders(mixed);
  const double psi_gain = remainders(alpha).first - r.first + __builtin_log1p(0.5 / mixed);
  const double psi1 = r.second + 1 / mixed, psi2 = r.third - 1 / square(mixed);
  const double of_mean = (0.5 - alpha * of[kS]) / (w1 * w2 * old.kappa + 1);
  evidence[0] = {of_mean / w1, 0.5 / square(w1), -1 / cube(w1)};
  evidence[1] = {
      d_alpha * (psi_gain - of[kLogQ]) + (alpha * of[kSP] - of[kP1] / 2 + of_mean) / w2,
      square(d_alpha) * psi1 - 2 * d_alpha * of[kP1] / w2 + (mixed * of[kP2] + 0.5) / square(w2),
      cube(d_alpha) * psi2 + 3 * d_alpha * of[kP2] / square(w2) -
          (2 * mixed * of[kP3] + 1) / cube(w2)};
}

// Writes the new scalars and the decays to apply, or returns false for a gradient to be skipped.
template <class MeansAt>
bool solve(AdaFvfScalars& scalars, const AdaFvfSettings& settings, Decays& decays,
           MeansAt means_at) {
  AdaFvfScalars next = scalars;
  if (scalars.kappa > 0) {
    fit(settings, scalars.pairs, next.pairs, [&](double w1, double w2, Derivatives* evidence) {
      weigh(means_at(decays_at(scalars.kappa, w1, w2)), w1, w2, scalars, settings.alpha0, evidence);
    });
  }
  const double w1 = mean(next.pairs[0]), w2 = mean(next.pairs[1]);
  next.kappa = w1 * w2 * scalars.kappa + 1;
  next.alpha = settings.alpha0 + w2 * (scalars.alpha - settings.alpha0) + 0.5;
  double total = next.kappa + next.alpha;
  for (const BetaPair& pair : next.pairs) total += pair.a + pair.c;
  if (!__builtin_isfinite(total)) return false;
  decays = decays_at(scalars.kappa, w1, w2);
  scalars = next;
  return true;
}

template <class T>
void step(const AdaFvfTensor* tensors, int64_t count, const AdaFvfSettings& settings, bool exact,
          int threads) {
  const Rows<Progress> progress_memory(1, count);
  Progress* const progress = progress_memory[0];
  int64_t chunk_count = 0, work = 0;
  for (int64_t t = 0; t < count; ++t) {
    const AdaFvfScalars& scalars = *tensors[t].scalars;
    BetaPair start[3];
    predict(settings, scalars.pairs, start);
    Decays decays = decays_at(scalars.kappa, mean(start[0]), mean(start[1]));
    if (scalars.kappa == 0) decays.retention = 1;
    progress[t] = {chunk_count, ceil_div(tensors[t].size, kTaskElements), decays, false};
    chunk_count += progress[t].chunks;
    work += tensors[t].size + kElementsPerFit;
  }
  if (work < kTaskElements) threads = 1;

  const Rows<Chunk> chunk_memory(1, chunk_count);
  Chunk* const chunks = chunk_memory[0];
  for (int64_t t = 0, chunk = 0; t < count; ++t) {
    for (int64_t begin = 0; begin < tensors[t].size; begin += kTaskElements) {
      chunks[chunk++] = {t, begin, min(kTaskElements, tensors[t].size - begin), {}};
    }
  }

  parallel_for(chunk_count, threads, [&](int64_t task, int) {
    const int64_t t = chunks[task].tensor;
    sweep<T>(tensors[t], progress[t].decays, settings.beta0, chunks[task]);
  });
  // An exact fit spends the threads on its sweeps.
  parallel_for(count, exact ? 1 : threads, [&](int64_t t, int) {
    const AdaFvfTensor& tensor = tensors[t];
    Chunk* const own = chunks + progress[t].first_chunk;
    const Terms swept = mean_terms(own, progress[t].chunks, tensor.size);
    const Decays start = progress[t].decays;
    const auto means_at = [&](Decays decays) {
      if (!exact) return extrapolate(swept, start, decays);
      parallel_for(progress[t].chunks, threads,
                   [&](int64_t task, int) { sweep<T>(tensor, decays, settings.beta0, own[task]); });
      return mean_terms(own, progress[t].chunks, tensor.size);
    };
    progress[t].usable = swept.of[kQ] * tensor.size < settings.surprise_limit &&
                         solve(*tensor.scalars, settings, progress[t].decays, means_at);
    *tensor.skipped += !progress[t].usable;
  });
  // Backwards, to begin with what the sweep left in the cache.
  parallel_for(chunk_count, threads, [&](int64_t task, int) {
    const Chunk& chunk = chunks[chunk_count - 1 - task];
    const Progress& own = progress[chunk.tensor];
    if (own.usable) update<T>(tensors[chunk.tensor], own.decays, settings, chunk);
  });
}

}  // namespace

void SVI_ADAFVF(Dtype dtype, const AdaFvfTensor* tensors, int64_t count,
                const AdaFvfSettings& settings, bool exact, int threads) {
  static constexpr decltype(&step<float>) kByDtype[] = {step<float>, step<double>, step<Bfloat16>,
                                                        step<Float16>};
  kByDtype[static_cast<int>(dtype)](tensors, count, settings, exact, threads);
}

}  // namespace svi::cpu
