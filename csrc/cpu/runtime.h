// What depends on the processor and the operating system that we find ourselves on.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace svi::cpu {

struct InstructionSet {
  std::string name;
  const Kernels& (*kernels)(Dtype);
};

// Those that were compiled in and that this processor runs, the fastest first.
std::vector<InstructionSet> instruction_sets();

// Asks for huge pages under memory that is still untouched. Faulting a fresh tensor in by 4 kB
// pages costs several times the pass that fills it.
void advise_huge_pages(void* data, size_t bytes);

}  // namespace svi::cpu
