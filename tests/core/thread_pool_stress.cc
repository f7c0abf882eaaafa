// Under ThreadSanitizer: several callers, changing thread counts, and workers that fall asleep.
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "base/thread_pool.h"

int main() {
  std::vector<std::thread> callers;
  std::vector<int> wrong(4);
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&wrong, caller] {
      for (int job = 0; job < 500; ++job) {
        const int threads = 1 + (job + caller) % 7, pieces = job % 50;
        std::vector<int> visits(pieces), by_thread(threads);
        fused_vit::parallel_runs(threads, pieces, 1 + job % 5,
                                 [&](int first, int last, int thread) {
                                   for (int piece = first; piece < last; ++piece) ++visits[piece];
                                   ++by_thread.at(thread);
                                   if (job % 10 == 0) std::this_thread::yield();
                                 });
        for (int count : visits) wrong[caller] += count != 1;
        if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  std::printf("%d wrong\n", wrong[0] + wrong[1] + wrong[2] + wrong[3]);
}
