#pragma once

#include <cstdio>
#include <cstdlib>

namespace emulation {

// 1, unless a test has made the hardware faulty.
float injected_error();

// What would be undefined on the hardware ends the test run.
inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "emulation fault: %s\n", rule);
  std::abort();
}

}  // namespace emulation
