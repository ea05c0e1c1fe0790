// Stands in for csrc/cuda/launch.cu: runs every thread of every launch on the host, one at a time.
// Linked with the real bindings, it makes a module that takes the place of svi_ext._cuda.
#include <stdexcept>

#include "cuda/dispatch.h"

namespace svi::cuda {

static bool fits(dim3 size, dim3 limit) {
  return size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

// Backwards, since a GPU promises no order.
template <class Visit>
static void for_each_index(dim3 size, Visit visit) {
  for (unsigned z = size.z; z--;) {
    for (unsigned y = size.y; y--;) {
      for (unsigned x = size.x; x--;) visit(uint3{x, y, z});
    }
  }
}

void aggregate(const Aggregation& job, void*) {
  dispatch(job, [&](auto kernel, const Geometry& geometry) {
    const dim3 block = geometry.block;
    if (!fits(geometry.grid, {0x7FFFFFFF, 65535, 65535}) || !fits(block, {1024, 1024, 64}) ||
        block.x * block.y * block.z > kBlockThreads) {
      throw std::runtime_error("CUDA would refuse this launch");
    }
    for_each_index(geometry.grid, [&](uint3 block_index) {
      for_each_index(block, [&](uint3 thread_index) {
        kernel.run(job, geometry.place(block_index, thread_index));
      });
    });
  });
}

std::string unsupported() { return ""; }
std::string build_summary() { return "a simulated grid"; }

}  // namespace svi::cuda
