// One thread block, with a fiber for each thread. Each warp runs as far as it can before the next
// one starts, which shows a missing barrier in at least one of the two orders.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx, blockDim;

namespace emulation {

void run_block(int threads, size_t shared_bytes, bool reversed, const std::function<void()>& body);

char* shared_memory();
void sync_block();
// Called where a vector is copied. Either side may be a register.
void note_copy(void* to, const void* from, int bytes);
float shuffle_xor(float value, int distance);
void copy_async(void* to, const void* from, bool valid);
void commit_copies();
void wait_for_copies(int pending);
void load_matrices(uint32_t* registers, const void* row, bool transposed);
// `values` is the float for each 16-bit pattern.
void mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, const float* values);
void mma_int8(int32_t* sums, const uint32_t* a, uint32_t b0, uint32_t b1);

}  // namespace emulation
