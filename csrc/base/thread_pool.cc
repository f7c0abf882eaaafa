#include "base/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <fstream>
#include <memory>
#include <mutex>
#include <thread>

#include "base/arithmetic.h"
#include "base/error.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fused_vit {
namespace {

// Longer than the gaps inside a forward pass, so that workers sleep only between calls.
constexpr std::chrono::microseconds kSpinTime{500};

#if defined(__x86_64__)
void relax() { _mm_pause(); }

// A subnormal operand costs Intel cores over 100 cycles, and padding rows hold arbitrary bits.
class FlushSubnormals {
 public:
  FlushSubnormals() { _mm_setcsr(0x9fc0); }  // FTZ, DAZ, round to nearest, no traps
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
};
#else
void relax() {}
struct [[maybe_unused]] FlushSubnormals {};
#endif

// Allocated before a job starts, since its bodies must not throw.
struct alignas(128) Scratch {
  char bytes[kThreadScratchBytes];
};
thread_local std::unique_ptr<Scratch> scratch;

// Yields now and then, for when there are more threads than cores.
template <class Condition>
bool spin_until(Condition done, std::chrono::steady_clock::duration limit) {
  const auto start = std::chrono::steady_clock::now();
  do {
    for (int i = 0; i < 128; ++i) {
      if (done()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() - start < limit);
  return false;
}

// Tasks [begin, end) in one word. The owner takes from the front and helpers from the back.
class alignas(128) TaskRange {
 public:
  void reset(int64_t begin, int64_t end) {
    bounds_.store(end << 32 | begin, std::memory_order_relaxed);
  }

  bool take(bool from_front, int longest_run, int& first, int& last) {
    int64_t bounds = bounds_.load(std::memory_order_relaxed);
    for (;;) {
      const int begin = static_cast<int>(bounds & 0xffffffff), end = static_cast<int>(bounds >> 32);
      if (begin >= end) return false;
      const int run = std::min(longest_run, ceil_div(end - begin, 3));
      first = from_front ? begin : end - run;
      last = first + run;
      const int64_t rest = from_front ? bounds + run : bounds - (int64_t{run} << 32);
      if (bounds_.compare_exchange_weak(bounds, rest, std::memory_order_relaxed)) return true;
    }
  }

 private:
  std::atomic<int64_t> bounds_{0};
};

// A job waits only for the workers that joined it, so one that is asleep or has lost its core
// delays nothing. Never destroyed: its workers are detached.
class Pool {
 public:
  void run(int threads, int tasks, int longest_run, TaskRunner runner, const void* context) {
    std::lock_guard<std::mutex> one_job_at_a_time(caller_mutex_);
    for (; workers_ + 1 < threads; ++workers_) {
      std::thread(&Pool::serve, this, workers_ + 1, std::unique_ptr<Scratch>(new Scratch)).detach();
    }
    longest_run_ = longest_run;
    runner_ = runner;
    context_ = context;
    threads_ = threads;
    for (int64_t i = 0; i < threads; ++i) {
      ranges_[i].reset(tasks * i / threads, tasks * (i + 1) / threads);
    }
    open_ = true;
    ++jobs_;
    for (int thread = 1; thread < threads; ++thread) wake(thread);
    work(0);
    open_ = false;
    spin_until([&] { return joined_ == 0; }, std::chrono::steady_clock::duration::max());
  }

 private:
  void work(int thread) {
    const FlushSubnormals flush;
    for (int i = 0; i < threads_; ++i) {
      TaskRange& range = ranges_[(thread + i) % threads_];
      for (int first, last; range.take(/*from_front=*/i == 0, longest_run_, first, last);) {
        runner_(context_, first, last, thread);
      }
    }
  }

  void serve(int thread, std::unique_ptr<Scratch> own_scratch) {
    scratch = std::move(own_scratch);
    pthread_setname_np(pthread_self(), "fused_vit");
    for (uint64_t seen = 0;;) {
      const auto wanted = [&] { return jobs_ != seen && thread < threads_; };
      if (!spin_until(wanted, kSpinTime)) sleep(thread, wanted);
      seen = jobs_;
      ++joined_;
      if (open_ && thread < threads_) work(thread);
      --joined_;
    }
  }

  // Each worker has its own condition variable, so that those beyond a lowered thread count stay
  // asleep.
  template <class Condition>
  void sleep(int thread, Condition wanted) {
    Sleeper& sleeper = sleepers_[thread];
    std::unique_lock<std::mutex> lock(sleeper.mutex);
    sleeper.asleep = true;
    sleeper.wakeup.wait(lock, wanted);
    sleeper.asleep = false;
  }

  void wake(int thread) {
    Sleeper& sleeper = sleepers_[thread];
    if (!sleeper.asleep) return;
    std::lock_guard<std::mutex> lock(sleeper.mutex);
    sleeper.wakeup.notify_one();
  }

  struct Sleeper {
    std::mutex mutex;
    std::condition_variable wakeup;
    std::atomic<bool> asleep{false};
  };

  std::mutex caller_mutex_;
  int workers_ = 0, longest_run_ = 1;
  TaskRunner runner_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> threads_{0};
  std::atomic<uint64_t> jobs_{0};
  std::atomic<bool> open_{false};  // workers may read the job only while this holds
  alignas(128) std::atomic<int> joined_{0};
  TaskRange ranges_[kMaxThreads];
  Sleeper sleepers_[kMaxThreads];
};

int cgroup_cores() {
  int64_t quota = 0, period = 0;  // "max" and -1 both mean no limit
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return kMaxThreads;
  return static_cast<int>(std::min<int64_t>(ceil_div(quota, period), kMaxThreads));
}

int usable_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return std::min(known ? CPU_COUNT(&allowed) : kMaxThreads, cgroup_cores());
}

std::atomic<int> chosen_threads{0};

// A forked child has none of the workers, and the locks may be held: it starts a new pool.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

int num_threads() {
  if (chosen_threads == 0) chosen_threads = usable_cores();
  return chosen_threads;
}

void set_num_threads(int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    refuse("The thread count must be 1 to ", kMaxThreads, ", but got ", threads, ".");
  }
  chosen_threads = threads;
}

void* thread_scratch() { return scratch.get(); }

void run_tasks(int threads, int tasks, int longest_run, TaskRunner runner, const void* context) {
  if (!scratch) scratch.reset(new Scratch);
  if (threads > 1 && tasks > 1) {
    pool->run(std::min(threads, kMaxThreads), tasks, longest_run, runner, context);
    return;
  }
  const FlushSubnormals flush;
  for (int first = 0; first < tasks; first += longest_run) {
    runner(context, first, std::min(tasks, first + longest_run), 0);
  }
}

}  // namespace fused_vit
