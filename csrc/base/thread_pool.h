// The process's worker threads. OpenMP won't do: libgomp hangs after fork, and importing Paddle
// sets OMP_NUM_THREADS=1.
#pragma once

#include <cstddef>
#include <new>

namespace fused_vit {

constexpr int kMaxThreads = 1024;

// Defaults to the cores that the process may use, by its affinity and its cgroup's quota.
int num_threads();
void set_num_threads(int threads);

using TaskRunner = void (*)(const void* context, int first, int last, int thread);
void run_tasks(int threads, int tasks, int longest_run, TaskRunner runner, const void* context);

// Calls body(first, last, thread) on runs of up to `longest_run` tasks, until each task is done
// once. Each thread starts on its own share of neighbouring tasks, in runs that shrink toward its
// end, and then helps the others. Bodies must not throw, and may nest only jobs of one thread.
template <class Body>
void parallel_runs(int threads, int tasks, int longest_run, const Body& body) {
  const TaskRunner runner = [](const void* context, int first, int last, int thread) {
    (*static_cast<const Body*>(context))(first, last, thread);
  };
  run_tasks(threads, tasks, longest_run, runner, &body);
}

// The same for body(task, thread).
template <class Body>
void parallel_for(int threads, int tasks, const Body& body) {
  parallel_runs(threads, tasks, 1, [&](int task, int, int thread) { body(task, thread); });
}

constexpr size_t kThreadScratchBytes = 192 << 10;
void* thread_scratch();

// For a body's large buffers, one set at a time: the caller's stack may have only 64 KiB.
template <class Buffers>
Buffers& on_thread_scratch() {
  static_assert(sizeof(Buffers) <= kThreadScratchBytes);
  return *new (thread_scratch()) Buffers;
}

}  // namespace fused_vit
