// Products with a CSR matrix. One thread sums a row, in entry order.
#pragma once

#include "cpu/activations.h"
#include "cpu/parallel.h"

namespace svi::cpu {
namespace {

constexpr int kTileVectors = 8;      // sums held in registers while a row's entries go by
constexpr int kPrefetchEntries = 8;  // the gathers' head start, which carries across row ends

// Rows cut into runs of about equal cost, where an entry and a row each count one.
class BalancedRuns {
 public:
  BalancedRuns(const Csr& a, int64_t width)
      : a_(a),
        cost_(a.offsets[a.rows] + a.rows),
        count(min(ceil_div(cost_ * width, 2 * kTaskElements), 1024)) {}

  int64_t begin(int64_t run) const {
    const int64_t target = cost_ * run / count;
    int64_t low = 0, high = a_.rows;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (a_.offsets[middle] + middle < target) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

 private:
  const Csr& a_;
  const int64_t cost_;

 public:
  const int64_t count;
};

SVI_INLINE void prefetch(const void* data, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) {
    __builtin_prefetch(static_cast<const char*>(data) + offset);
  }
}

// sums[0 : Vectors] <- row `row` of A times that many vectors of x, the last with `last` lanes.
template <int Vectors, class T, class Count>
SVI_INLINE void sum_tile(const Csr& a, int64_t row, const T* x, int64_t stride, Count last,
                         Sum<T>* sums) {
  const auto* values = static_cast<const Sum<T>*>(a.values);
  const int64_t final_entry = a.offsets[a.rows] - 1, end = a.offsets[row + 1];
  Vec<T> tile[Vectors] = {};
  for (int64_t entry = a.offsets[row]; entry < end; ++entry) {
    prefetch(x + a.columns[min(entry + kPrefetchEntries, final_entry)] * stride,
             Vectors * kLanes<T> * sizeof(T));
    const T* source = x + a.columns[entry] * stride;
    const Sum<T> value = values[entry];
#pragma GCC unroll 16
    for (int v = 0; v < Vectors - 1; ++v) tile[v] += value * load(source + v * kLanes<T>);
    tile[Vectors - 1] += value * load(source + (Vectors - 1) * kLanes<T>, last);
  }
#pragma GCC unroll 16
  for (int v = 0; v < Vectors; ++v) store(sums + v * kLanes<T>, tile[v]);
}

// The same for any width up to Vectors vectors.
template <int Vectors, class T>
SVI_INLINE void sum_narrow_tile(const Csr& a, int64_t row, const T* x, int64_t stride, int width,
                                Sum<T>* sums) {
  const int last = width - (Vectors - 1) * kLanes<T>;
  if (last == kLanes<T>) return sum_tile<Vectors>(a, row, x, stride, Whole{}, sums);
  if (last > 0) return sum_tile<Vectors>(a, row, x, stride, last, sums);
  if constexpr (Vectors > 1) sum_narrow_tile<Vectors - 1>(a, row, x, stride, width, sums);
}

template <class T>
void sum_row(const Csr& a, int64_t row, const T* x, int64_t stride, int64_t width, Sum<T>* sums) {
  constexpr int64_t kTile = kTileVectors * kLanes<T>;
  for (int64_t c = 0; c < width; c += kTile) {
    sum_narrow_tile<kTileVectors>(a, row, x + c, stride, min(kTile, width - c), sums + c);
  }
}

template <class T>
void aggregate(Csr a, Matrix x, int64_t batches, const void* bias, Activation activation,
               bool accumulate, Matrix out, int threads) {
  using S = Sum<T>;
  const int64_t width = out.columns;
  if (out.rows == 0 || width == 0) return;
  const BalancedRuns runs(a, width);
  const Rows<S> scratch(threads, width);
  Rows<S> offset(1, width);
  offset.fill(bias, 1, width);
  if (out.rows * width < kTaskElements && runs.count == 1) threads = 1;

  parallel_for(batches * runs.count, threads, [&](int64_t task, int thread) {
    const int64_t batch = task / runs.count, run = task % runs.count;
    const T* source = row_of<T>(x, batch * (x.rows / batches));
    S* sums = scratch[thread];
    for (int64_t row = runs.begin(run), end = runs.begin(run + 1); row < end; ++row) {
      T* target = row_of<T>(out, batch * a.rows + row);
      sum_row(a, row, source, x.stride, width, sums);
      if (bias || accumulate) {
        for_vectors<T>(width, [&](int64_t c, auto count) {
          const Vec<T> before = accumulate ? load(target + c, count) : Vec<T>{};
          store(sums + c, load(sums + c) + before + load(offset[0] + c));
        });
      }
      activate_row(activation, sums, width);
      for_vectors<T>(width, [=](int64_t c, auto n) { store(target + c, load(sums + c), n); });
    }
  });
}

template <class T>
void entry_dots(Csr a, Matrix left, Matrix right, int64_t batches, void* out, int threads) {
  const int64_t width = left.columns, final_entry = a.offsets[a.rows] - 1;
  const int64_t right_rows = right.rows / max(batches, 1);
  const BalancedRuns runs(a, max(batches * width, 1));

  parallel_for(runs.count, threads, [&](int64_t run, int) {
    for (int64_t row = runs.begin(run), end = runs.begin(run + 1); row < end; ++row) {
      for (int64_t entry = a.offsets[row]; entry < a.offsets[row + 1]; ++entry) {
        const int64_t ahead = a.columns[min(entry + kPrefetchEntries, final_entry)];
        Vec<T> products{};
        for (int64_t batch = 0; batch < batches; ++batch) {
          prefetch(row_of<T>(right, batch * right_rows + ahead), min(width * sizeof(T), 1024));
          const T* l = row_of<T>(left, batch * a.rows + row);
          const T* r = row_of<T>(right, batch * right_rows + a.columns[entry]);
          for_vectors<T>(width,
                         [&](int64_t c, auto n) { products += load(l + c, n) * load(r + c, n); });
        }
        static_cast<Sum<T>*>(out)[entry] = sum_lanes(products);
      }
    }
  });
}

}  // namespace
}  // namespace svi::cpu
