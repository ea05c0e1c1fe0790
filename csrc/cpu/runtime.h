// What depends on the processor that we find ourselves on.
#pragma once

#include <string>
#include <vector>

#include "cpu/adafvf.h"
#include "cpu/kernels.h"

namespace svi::cpu {

struct InstructionSet {
  std::string name;
  const Kernels& (*kernels)(Dtype);
  AdaFvfStep* adafvf;
};

// Those that were compiled in and that this processor runs, the fastest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace svi::cpu
