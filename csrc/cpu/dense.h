// A layer's dense products, for many rows and a weight that stays in cache. Each block of rows is
// read once, and the passes around its products run while it is at hand.
#pragma once

#include "cpu/product.h"
#include "cpu/tail.h"

namespace svi::cpu {
namespace {

constexpr int64_t kBlockRows = 16 * kStripRows;

SVI_INLINE int64_t whole_strips(int64_t rows) { return ceil_div(rows, kStripRows) * kStripRows; }

// One block of rows for each thread. The spare line in a row keeps a column out of one cache set.
template <class S>
class Blocks {
 public:
  Blocks(int threads, int64_t rows, int64_t width)
      : rows_(whole_strips(rows)), data_(threads * rows_, whole_strips(width) + kLanes<S>) {}
  SVI_INLINE S* row(int thread, int64_t row) const { return data_[thread * rows_ + row]; }
  int64_t stride() const { return data_.stride; }

 private:
  const int64_t rows_;
  const Rows<S> data_;
};

// A weight, as the right-hand operand of every block.
template <class S>
class PackedWeight {
 public:
  explicit PackedWeight(const Strided& right)
      : data_(1, Panels<S>::size(right.rows, right.columns)), panels{data_[0], right.rows} {
    constexpr int64_t kSide = 16;  // a transposed weight is copied in squares, for the cache
    const S* from = static_cast<const S*>(right.data);
    for (int64_t column = 0; column < right.columns; column += kPanel<S>) {
      const int64_t count = min(kPanel<S>, right.columns - column);
      for (int64_t row = 0; row < right.rows; row += kSide) {
        const int64_t height = min(kSide, right.rows - row);
        const S* source = from + row * right.row_stride + column * right.column_stride;
        S* target = panels.at(row, column);
        if (right.column_stride == 1) {
          for (int64_t r = 0; r < height; ++r) {
            __builtin_memcpy(target + r * kPanel<S>, source + r * right.row_stride,
                             count * sizeof(S));
          }
          continue;
        }
        for (int64_t c = 0; c < count; ++c) {
          for (int64_t r = 0; r < height; ++r) {
            target[r * kPanel<S> + c] = source[r * right.row_stride + c * right.column_stride];
          }
        }
      }
    }
  }

 private:
  const Rows<S> data_;

 public:
  const Panels<S> panels;
};

// Threads that a product of this many multiplications keeps busy.
SVI_INLINE int useful_threads(int threads, int64_t rows, int64_t per_row) {
  return max(min(min(threads, ceil_div(rows, kBlockRows)), rows * per_row / (32 * kTaskElements)),
             1);
}

template <class T>
void linear(Matrix x, Strided right, const void* bias, Activation activation, Matrix out,
            int threads) {
  using S = Sum<T>;
  const int64_t depth = x.columns, width = out.columns;
  threads = useful_threads(threads, x.rows, depth * width);
  const PackedWeight<S> weight(right);
  const int64_t block_rows = min(kBlockRows, x.rows), blocks = ceil_div(x.rows, kBlockRows);
  const Blocks<S> inputs(threads, block_rows, depth), sums(threads, block_rows, width);
  Rows<S> offset(1, width);
  offset.fill(bias, 1, width);
  // Long products are balanced as they go; short ones keep the backward's shares of rows.
  const int64_t runs = x.rows * depth * width < 1 << 28 ? threads : min(blocks, 8 * threads);

  parallel_for(runs, threads, [&](int64_t run, int thread) {
    const int64_t end = min(blocks * (run + 1) / runs * kBlockRows, x.rows);
    for (int64_t first = blocks * run / runs * kBlockRows; first < end; first += kBlockRows) {
      const int64_t rows = min(kBlockRows, end - first);
      for (int64_t row = 0; row < rows; ++row) {
        copy_row(row_of<T>(x, first + row), inputs.row(thread, row), depth);
      }
      Lookahead lookahead;
      lookahead.add<T>(out, first, first + rows);
      lookahead.add<T>(x, first + rows, min(first + rows + kBlockRows, end));
      multiply_block<false>(inputs.row(thread, 0), inputs.stride(), weight.panels,
                            sums.row(thread, 0), sums.stride(), rows, depth, width, lookahead);
      for (int64_t row = 0; row < rows; ++row) {
        finish_row(sums.row(thread, row), bias ? offset[0] : nullptr, activation,
                   row_of<T>(out, first + row), width);
      }
    }
  });
}

template <class T>
void dense_backward(Matrix grad, Matrix u, Tail tail, const void* means, bool skip, Matrix x,
                    Strided right, void* d_weight, void* d_bias, Matrix d_x, int threads) {
  using S = Sum<T>;
  const bool for_weight = d_weight != nullptr, for_input = right.data != nullptr;
  const bool skipped = for_weight && skip, true_ = for_input || !skipped;
  const int64_t outputs = grad.columns, inputs = for_weight ? x.columns : right.columns;
  threads = useful_threads(threads, grad.rows, outputs * inputs);
  const RowTail<T> row_tail(tail, outputs, threads, means);
  const PackedWeight<S> weight(right);
  const int64_t block_rows = min(kBlockRows, grad.rows), blocks = ceil_div(grad.rows, kBlockRows);
  const Blocks<S> skipped_block(threads * skipped, block_rows, outputs);
  const Blocks<S> true_block(threads * true_, block_rows, outputs);
  const Blocks<S>& own_block = skipped ? skipped_block : true_block;
  const Blocks<S> d_x_block(threads * for_input, block_rows, inputs);
  const Rows<S> x_panels(threads * for_weight, Panels<S>::size(block_rows, inputs));
  // Each thread sums one run of blocks into a direction of its own.
  const Blocks<S> partial(threads * for_weight, outputs, inputs);
  const Rows<double> partial_bias(threads, outputs);

  parallel_for(threads, threads, [&](int64_t run, int) {
    const Panels<S> packed_x{x_panels[run], block_rows};
    const int64_t end = min(blocks * (run + 1) / threads * kBlockRows, grad.rows);
    for (int64_t first = blocks * run / threads * kBlockRows; first < end; first += kBlockRows) {
      const int64_t rows = min(kBlockRows, end - first), next = first + rows;
      for (int64_t row = 0; row < rows; ++row) {
        const auto pulled = row_tail.pull_back(run, first + row, row_of<T>(grad, first + row),
                                               optional_row<T>(u, first + row), true_);
        if (skipped) row_tail.write_cotangent(pulled, true, skipped_block.row(run, row));
        if (true_) row_tail.write_cotangent(pulled, false, true_block.row(run, row));
        if (!for_weight) continue;
        const T* source = row_of<T>(x, first + row);
        for_vectors<T>(inputs, [=](int64_t c, auto count) {
          store(packed_x.at(row, c), load(source + c, count));
        });
      }
      Lookahead lookahead;
      lookahead.add<T>(d_x, first, next);
      lookahead.add<T>(grad, next, min(next + kBlockRows, end));
      lookahead.add<T>(u, next, min(next + kBlockRows, end));
      lookahead.add<T>(x, next, min(next + kBlockRows, end));

      if (for_weight) {
        multiply_block<true>(own_block.row(run, 0), own_block.stride(), packed_x,
                             partial.row(run, 0), partial.stride(), outputs, rows, inputs,
                             lookahead);
        for (int64_t c = 0; c < outputs; c += kLanes<S>) {
          Vec<S> sum{};
          for (int64_t row = 0; row < rows; ++row) sum += load(own_block.row(run, row) + c);
          for (int lane = 0; lane < kLanes<S>; ++lane) partial_bias[run][c + lane] += sum[lane];
        }
      }
      if (for_input) {
        multiply_block<false>(true_block.row(run, 0), true_block.stride(), weight.panels,
                              d_x_block.row(run, 0), d_x_block.stride(), rows, outputs, inputs,
                              lookahead);
        for (int64_t row = 0; row < rows; ++row) {
          copy_row(d_x_block.row(run, row), row_of<T>(d_x, first + row), inputs);
        }
      }
    }
  });

  for (int64_t output = 0; for_weight && output < outputs; ++output) {
    S* target = static_cast<S*>(d_weight) + output * inputs;
    for_vectors<S>(inputs, [&](int64_t c, auto count) {
      Vec<S> sum{};
      for (int run = 0; run < threads; ++run) sum += load(partial.row(run, output) + c);
      store(target + c, sum, count);
    });
    for (int run = 1; run < threads; ++run) partial_bias[0][output] += partial_bias[run][output];
    static_cast<S*>(d_bias)[output] = partial_bias[0][output];
  }
}

}  // namespace
}  // namespace svi::cpu
