#include "core/checksum.h"

#include <algorithm>

#include "cpu/thread_pool.h"

namespace fused_vit {

void checksum(const std::vector<Bytes>& spans, uint64_t* sums) {
  constexpr size_t kPieceBytes = 1024 * kChecksumBlock;  // some microseconds
  struct Piece {
    size_t span, start;
    uint64_t sum;
  };
  std::vector<Piece> pieces;
  for (size_t span = 0; span < spans.size(); ++span) {
    for (size_t start = 0; start < spans[span].size; start += kPieceBytes)
      pieces.push_back({span, start, 0});
  }
  cpu::parallel_for(cpu::num_threads(), static_cast<int>(pieces.size()), [&](int index, int) {
    Piece& piece = pieces[index];
    const Bytes span = spans[piece.span];
    const size_t end = std::min(span.size, piece.start + kPieceBytes);
    uint64_t sum = 0;
    for (size_t start = piece.start; start < end; start += kChecksumBlock)
      sum += checksum_of_block(span, start);
    piece.sum = sum;
  });
  std::fill_n(sums, spans.size(), 0);
  for (const Piece& piece : pieces) sums[piece.span] += piece.sum;
}

}  // namespace fused_vit
