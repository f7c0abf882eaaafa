// Fragment layouts follow the PTX ISA's sections on ldmatrix, mma.m16n8k16 and mma.m16n8k32.
#include "block.h"

#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda_runtime.h"
#include "fault.h"
#include "traffic.h"

#define UNCHECKED __attribute__((no_sanitize("address")))

namespace emulation {
namespace {

constexpr int kLanes = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

// swapcontext makes a system call, so it only starts a fiber. After that they switch by longjmp.
struct Context {
  void* resume_point[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

UNCHECKED __attribute__((noinline)) void jump(Context& to) {
  __builtin_longjmp(to.resume_point, 1);
}

UNCHECKED __attribute__((noinline)) void switch_context(Context& from, Context& to,
                                                        ucontext_t* start = nullptr) {
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (__builtin_setjmp(from.resume_point) == 0)
    start ? static_cast<void>(setcontext(start)) : jump(to);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

struct Copy {
  void* to;
  const void* from;  // null: zeros
  int commit;
};

enum class Waits { kNothing, kWarp, kBlock, kEnd };

struct Thread {
  Context context;
  Waits waits;
  std::vector<Copy> copies;
  int commits;
  // What it brought to a warp-wide instruction.
  void (*instruction)(Thread* warp);
  const void* in;
  void* out;
  uint32_t words[2];
  const float* values;
};

Thread threads[kMaxThreads];
Thread* current;
Context scheduler;
const std::function<void()>* kernel;
char* shared;
size_t shared_size;

UNCHECKED void wait(Waits what) {
  current->waits = what;
  switch_context(current->context, scheduler);
}

UNCHECKED void serve() {
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  for (;;) {
    (*kernel)();
    wait(Waits::kEnd);
  }
}

UNCHECKED void resume(int index) {
  Context& context = (current = &threads[index])->context;
  threadIdx.x = index;
  if (context.stack) return switch_context(scheduler, context);
  static ucontext_t start;
  getcontext(&start);
  void* stack =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.stack = start.uc_stack.ss_sp = stack;
  context.stack_bytes = kStackBytes;
  start.uc_stack.ss_size = kStackBytes - index % 64 * 1088;  // or all their tops share cache sets
  makecontext(&start, serve, 0);
  switch_context(scheduler, context, &start);
}

UNCHECKED void join_warp(void (*instruction)(Thread*), const void* in, void* out,
                         uint32_t first = 0, uint32_t second = 0) {
  current->instruction = instruction;
  current->in = in;
  current->out = out;
  current->words[0] = first;
  current->words[1] = second;
  wait(Waits::kWarp);
}

// Until every lane is at a block barrier or its end.
UNCHECKED void run_warp(int first, bool reversed) {
  Thread* warp = threads + first;
  for (;;) {
    for (int i = 0; i < kLanes; ++i) {
      const int lane = reversed ? kLanes - 1 - i : i;
      if (warp[lane].waits == Waits::kNothing) resume(first + lane);
    }
    count_bank_conflicts();
    if (std::none_of(warp, warp + kLanes, [](const Thread& t) { return t.waits == Waits::kWarp; }))
      return;
    for (int lane = 0; lane < kLanes; ++lane) {
      require(warp[lane].waits == Waits::kWarp && warp[lane].instruction == warp[0].instruction,
              "not all lanes reached a warp-wide instruction");
    }
    warp[0].instruction(warp);
    for (int lane = 0; lane < kLanes; ++lane) warp[lane].waits = Waits::kNothing;
  }
}

void check_shared(const void* pointer) {
  const char* at = static_cast<const char*>(pointer);
  require(capability() >= 80, "an instruction of sm_80 ran on an older card");
  require(reinterpret_cast<uintptr_t>(at) % 16 == 0, "misaligned shared memory");
  require(at >= shared && at + 16 <= shared + shared_size, "outside shared memory");
}

void note_access(const void* pointer, int bytes, bool writes, const void* instruction) {
  if (!traffic.watched) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  const auto inside = [&](const void* start, size_t size) {
    return address - reinterpret_cast<uintptr_t>(start) < size;
  };
  if (inside(shared, shared_size)) {
    note_shared_access(threadIdx.x % kLanes, address, bytes, instruction);
  } else if (!inside(current->context.stack, kStackBytes) &&
             !__asan_addr_is_in_fake_stack(__asan_get_current_fake_stack(),
                                           const_cast<void*>(pointer), nullptr, nullptr)) {
    note_global_access(address, writes);
  }
}

template <bool Transposed>
UNCHECKED void do_load_matrices(Thread* warp) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const Thread* rows = warp + 8 * matrix;
    const auto at = [&](int row, int column) UNCHECKED {
      return uint32_t{static_cast<const uint16_t*>(rows[row].in)[column]};
    };
    for (int lane = 0; lane < kLanes; ++lane) {
      const int g = lane / 4, c = lane % 4 * 2;
      static_cast<uint32_t*>(warp[lane].out)[matrix] =
          Transposed ? at(c, g) | at(c + 1, g) << 16 : at(g, c) | at(g, c + 1) << 16;
    }
  }
}

UNCHECKED void do_mma(Thread* warp) {
  float a[16][16], b[16][8], product[16][8] = {};
  const float* values = warp[0].values;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int g = lane / 4, c = lane % 4 * 2;
    const uint32_t* left = static_cast<const uint32_t*>(warp[lane].in);
    for (int i = 0; i < 8; ++i)
      a[g + i / 2 % 2 * 8][c + i % 2 + i / 4 * 8] = values[left[i / 2] >> i % 2 * 16 & 0xffff];
    for (int i = 0; i < 4; ++i)
      b[c + i % 2 + i / 2 * 8][g] = values[warp[lane].words[i / 2] >> i % 2 * 16 & 0xffff];
  }
  for (int i = 0; i < 16 * 16; ++i) {
    for (int n = 0; n < 8; ++n) product[i / 16][n] += a[i / 16][i % 16] * b[i % 16][n];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      static_cast<float*>(warp[lane].out)[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

UNCHECKED void do_mma_int8(Thread* warp) {
  int8_t a[16][32], b[32][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int g = lane / 4, c = lane % 4 * 4;
    const int8_t* left = static_cast<const int8_t*>(warp[lane].in);
    const int8_t* right = reinterpret_cast<const int8_t*>(warp[lane].words);
    for (int i = 0; i < 16; ++i) a[g + i / 4 % 2 * 8][c + i % 4 + i / 8 * 16] = left[i];
    for (int i = 0; i < 8; ++i) b[c + i % 4 + i / 4 * 16][g] = right[i];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int32_t& sum = static_cast<int32_t*>(warp[lane].out)[i];
      for (int k = 0; k < 32; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[k][lane % 4 * 2 + i % 2];
    }
  }
}

UNCHECKED void do_shuffle(Thread* warp) {
  for (int lane = 0; lane < kLanes; ++lane) {
    *static_cast<float*>(warp[lane].out) =
        *static_cast<const float*>(warp[lane ^ warp[lane].words[0]].in);
  }
}

}  // namespace

void run_block(int count, size_t shared_bytes, bool reversed, const std::function<void()>& body) {
  require(count % kLanes == 0 && count <= kMaxThreads, "a block must be whole warps");
  pthread_attr_t attributes;
  static thread_local Context own = [&] {
    Context context;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, const_cast<void**>(&context.stack), &context.stack_bytes);
    return context;
  }();
  scheduler = own;
  kernel = &body;
  shared_size = shared_bytes;
  require(posix_memalign(reinterpret_cast<void**>(&shared), 128, shared_bytes) == 0,
          "out of memory");
  std::memset(shared, 0xff, shared_bytes);  // NaN in every type
  for (int i = 0; i < count; ++i) {
    threads[i].waits = Waits::kNothing;
    threads[i].copies.clear();
    threads[i].commits = 0;
  }
  for (;;) {
    for (int i = 0; i < count; i += kLanes) run_warp(reversed ? count - kLanes - i : i, reversed);
    const auto ended = std::count_if(threads, threads + count,
                                     [](const Thread& t) { return t.waits == Waits::kEnd; });
    if (ended == count) break;
    require(ended == 0, "not all threads reached a barrier");
    for (int i = 0; i < count; ++i) threads[i].waits = Waits::kNothing;
  }
  std::free(shared);
}

char* shared_memory() { return shared; }
void sync_block() { wait(Waits::kBlock); }

void note_copy(void* to, const void* from, int bytes) {
  note_access(from, bytes, false, __builtin_return_address(0));
  note_access(to, bytes, true, __builtin_return_address(0));
}

UNCHECKED float shuffle_xor(float value, int distance) {
  float result;
  join_warp(do_shuffle, &value, &result, distance);
  return result;
}

// The target is spoilt at once and filled only by the wait: both extremes that the hardware allows.
void copy_async(void* to, const void* from, bool valid) {
  check_shared(to);
  require(reinterpret_cast<uintptr_t>(from) % 16 == 0, "misaligned source of cp.async");
  note_access(to, 16, true, __builtin_return_address(0));
  if (valid) note_access(from, 16, false, nullptr);
  std::memset(to, 0xff, 16);
  current->copies.push_back({to, valid ? from : nullptr, current->commits});
}

void commit_copies() { ++current->commits; }

void wait_for_copies(int pending) {
  auto& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->commit < current->commits - pending; ++copy) {
    copy->from ? std::memcpy(copy->to, copy->from, 16) : std::memset(copy->to, 0, 16);
  }
  copies.erase(copies.begin(), copy);
}

void load_matrices(uint32_t* registers, const void* row, bool transposed) {
  check_shared(row);
  note_access(row, 16, false, __builtin_return_address(0));
  join_warp(transposed ? do_load_matrices<true> : do_load_matrices<false>, row, registers);
}

UNCHECKED void mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, const float* values) {
  current->values = values;
  join_warp(do_mma, a, sums, b0, b1);
}

UNCHECKED void mma_int8(int32_t* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
  join_warp(do_mma_int8, a, sums, b0, b1);
}

}  // namespace emulation
