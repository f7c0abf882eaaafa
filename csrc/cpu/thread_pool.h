// The process's worker threads. OpenMP won't do: libgomp hangs after fork, and importing Paddle
// sets OMP_NUM_THREADS=1.
#pragma once

#include <cstddef>
#include <new>

namespace fused_vit::cpu {

// Defaults to the cores that the process may use, by its affinity and its cgroup's quota.
int num_threads();
void set_num_threads(int threads);

using Task = void (*)(const void* context, int first, int last, int thread);
void run_pieces(int threads, int pieces, int longest_run, Task task, const void* context);

// Calls body(first, last, thread) on runs of up to `longest_run` pieces, until each piece is done
// once. Each thread starts on its own share of neighbouring pieces, in runs that shrink toward its
// end, and then helps the others. Bodies must not throw, and may nest only jobs of one thread.
template <class Body>
void parallel_runs(int threads, int pieces, int longest_run, const Body& body) {
  const Task task = [](const void* context, int first, int last, int thread) {
    (*static_cast<const Body*>(context))(first, last, thread);
  };
  run_pieces(threads, pieces, longest_run, task, &body);
}

// The same for body(piece, thread).
template <class Body>
void parallel_for(int threads, int pieces, const Body& body) {
  parallel_runs(threads, pieces, 1, [&](int piece, int, int thread) { body(piece, thread); });
}

constexpr size_t kThreadScratchBytes = 192 << 10;
void* thread_scratch();

// For a body's large buffers, one set at a time: the caller's stack may have only 64 KiB.
template <class Buffers>
Buffers& on_thread_scratch() {
  static_assert(sizeof(Buffers) <= kThreadScratchBytes);
  return *new (thread_scratch()) Buffers;
}

}  // namespace fused_vit::cpu
