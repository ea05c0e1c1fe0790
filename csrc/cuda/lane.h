// The columns that one thread owns, and how it reads and writes them in any row.
#pragma once

#include <cstdint>

#include "cuda/device.h"

namespace svi::cuda {

constexpr int kPackBytes = 16;  // the widest load
template <class T>
constexpr int kPackSize = kPackBytes / sizeof(T);

template <class T, int kCount>
struct alignas(kPackBytes) Pack {
  T at[kCount];
};

// The lanes of a tile share `lanes * kCount` adjacent columns. With `kAligned`, each has adjacent
// ones and moves them in 16-byte accesses. Otherwise they take turns, element by element, so that
// their accesses still coalesce, and the row may end anywhere.
template <int kCount, bool kAligned>
class Lane {
 public:
  SVI_DEVICE Lane(int64_t tile, int lane, int lanes, int64_t width)
      : first_(tile * lanes * kCount + (kAligned ? lane * kCount : lane)),
        step_(kAligned ? 1 : lanes),
        reach_(width - first_ < lanes * kCount ? int(width - first_) : lanes * kCount) {}

  SVI_DEVICE bool idle() const { return reach_ <= 0; }

  // Needs no alignment. Columns past the row's end read as zeros.
  template <class T>
  SVI_DEVICE Pack<T, kCount> load_elements(const T* row) const {
    Pack<T, kCount> pack{};
    SVI_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (owns(i)) pack.at[i] = row[first_ + i * step_];
    }
    return pack;
  }

  template <class T>
  SVI_DEVICE Pack<T, kCount> load(const T* row) const {
    if constexpr (kAligned) {
      return *reinterpret_cast<const Pack<T, kCount>*>(row + first_);
    } else {
      return load_elements(row);
    }
  }

  template <class T>
  SVI_DEVICE void store(T* row, const Pack<T, kCount>& pack) const {
    if constexpr (kAligned) {
      *reinterpret_cast<Pack<T, kCount>*>(row + first_) = pack;
    } else {
      SVI_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (owns(i)) row[first_ + i * step_] = pack.at[i];
      }
    }
  }

 private:
  SVI_DEVICE bool owns(int i) const { return kAligned || i * step_ < reach_; }

  int64_t first_;
  int step_;
  int reach_;  // the columns from `first_` to the row's end, capped at a tile
};

}  // namespace svi::cuda
