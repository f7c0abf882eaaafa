#include "base/checksum.h"

#include <algorithm>

#include "base/thread_pool.h"

namespace fused_vit {

void checksum(const std::vector<Bytes>& spans, uint64_t* sums) {
  constexpr size_t kTaskBytes = 1024 * kChecksumBlock;  // some microseconds
  struct Task {
    size_t span, start;
    uint64_t sum;
  };
  std::vector<Task> tasks;
  for (size_t span = 0; span < spans.size(); ++span) {
    for (size_t start = 0; start < spans[span].size; start += kTaskBytes)
      tasks.push_back({span, start, 0});
  }
  parallel_for(num_threads(), static_cast<int>(tasks.size()), [&](int index, int) {
    Task& task = tasks[index];
    const Bytes span = spans[task.span];
    const size_t end = std::min(span.size, task.start + kTaskBytes);
    uint64_t sum = 0;
    for (size_t start = task.start; start < end; start += kChecksumBlock)
      sum += checksum_of_block(span, start);
    task.sum = sum;
  });
  std::fill_n(sums, spans.size(), 0);
  for (const Task& task : tasks) sums[task.span] += task.sum;
}

}  // namespace fused_vit
