// Products on Intel's tile unit. With two planes of bfloat16, three of the four cross products give
// about 16 bits.
#pragma once

#include "cpu/engines/int8.h"
#include "cpu/simd/dot_instructions.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// All eight tiles are 16 rows of 64 bytes. 2x2 tiles of sums leave two for each operand.
class TileSession {
 public:
  TileSession() { tile_configure(&kConfig); }
  ~TileSession() { tile_release(); }  // or every context switch saves 8 KB

 private:
  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config kConfig = {
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

template <class ElementType>
struct AmxShape : EngineDefaults {
  using Element = ElementType;
  static constexpr int kTileRows = 32, kTileCols = 32, kStripRows = 16;
  static constexpr bool kAsyncMultiply = true;
  using Session = TileSession;
};

// With two planes each value is split into high and low parts.
template <int Planes>
struct Bf16Format : AmxShape<uint16_t> {
  static constexpr int kGroup = 32, kPlanes = Planes;
  static constexpr bool kFastActivations = Planes == 1;

  FUSED_VIT_INLINE void store_left(uint16_t* at, Vec v) const {
    for (int plane = 0; plane < Planes; ++plane) {
      const Halves part = split_off(v);
      std::memcpy(at + plane * kStripRows * kGroup, &part, sizeof part);
    }
  }

  FUSED_VIT_INLINE void store_right(uint16_t* group, int k, int column, Vec even, Vec odd) const {
    uint16_t* at = group + k * kTileCols + 2 * column;
    for (int plane = 0; plane < Planes; ++plane) {
      const Bits pairs = zero_extend(split_off(even)) | zero_extend(split_off(odd)) << 16;
      std::memcpy(at + plane * kGroup * kTileCols, &pairs, sizeof pairs);
    }
  }

 private:
  // Returns x as bfloat16, and leaves in x what that misses.
  static FUSED_VIT_INLINE Halves split_off(Vec& x) {
    const Halves part = narrow_to_bf16(x);
    if constexpr (Planes > 1) x -= bit_cast<Vec>(zero_extend(part) << 16);
    return part;
  }
};

template <class Format>
struct TileProducts : Format {
  using Element = typename Format::Element;

  // The tile unit runs on its own, so vector_work() gets the vector units once in each group.
  template <class VectorWork>
  static FUSED_VIT_INLINE void multiply(const Tile<Element>& tile, VectorWork&& vector_work) {
    if (tile.rows > Format::kStripRows) return multiply_strips<true>(tile, vector_work);
    multiply_strips<false>(tile, vector_work);
  }

  static void multiply(const Tile<Element>& tile) {
    Prefetcher ahead = tile.ahead;
    multiply(tile, [&] { ahead.step(); });
  }

 private:
  static constexpr int kRowBytes = 64, kTileElements = 16 * kRowBytes / sizeof(Element);
  enum { kSums00, kSums01, kSums10, kSums11, kLeft0, kLeft1, kRight0, kRight1 };

  template <int Sums, int Left, int Right>
  static FUSED_VIT_INLINE void tile_dot() {
    if constexpr (sizeof(Element) == 1) return tile_dot_bytes<Sums, Left, Right>();
    tile_dot_bf16<Sums, Left, Right>();
  }

  // The processor does not rename tile registers, so a load waits for the register's last reader.
  // Each load therefore comes as late as it can.
  template <bool BothStrips, bool LoadLeft, bool LoadRight>
  static FUSED_VIT_INLINE void add_product(const Element* left, size_t strip_stride,
                                           const Element* right) {
    if constexpr (LoadLeft) tile_stream<kLeft0>(left, kRowBytes);
    if constexpr (LoadRight) tile_load<kRight0>(right, 2 * kRowBytes);
    tile_dot<kSums00, kLeft0, kRight0>();
    if constexpr (LoadRight) tile_load<kRight1>(right + Format::kGroup, 2 * kRowBytes);
    tile_dot<kSums01, kLeft0, kRight1>();
    if constexpr (BothStrips) {
      if constexpr (LoadLeft) tile_stream<kLeft1>(left + strip_stride, kRowBytes);
      tile_dot<kSums10, kLeft1, kRight0>();
      tile_dot<kSums11, kLeft1, kRight1>();
    }
  }

  template <bool BothStrips, class Move>
  static FUSED_VIT_INLINE void for_each_sums(const Tile<Element>& tile, Move move) {
    move(std::integral_constant<int, kSums00>{}, tile.sums);
    move(std::integral_constant<int, kSums01>{}, tile.sums + 16);
    if constexpr (BothStrips) {
      move(std::integral_constant<int, kSums10>{}, tile.sums + 16 * tile.sums_stride);
      move(std::integral_constant<int, kSums11>{}, tile.sums + 16 * tile.sums_stride + 16);
    }
  }

  template <bool BothStrips, class VectorWork>
  static FUSED_VIT_INLINE void multiply_strips(const Tile<Element> tile, VectorWork& vector_work) {
    const int64_t sums_bytes = tile.sums_stride * sizeof(float);
    for_each_sums<BothStrips>(tile, [&](auto sums, float* at) {
      tile.accumulate ? tile_load<sums.value>(at, sums_bytes) : tile_zero<sums.value>();
    });
    const Element* left = tile.left;
    const Element* right = tile.right;
    for (int group = tile.groups; group > 0; --group) {
      if constexpr (Format::kPlanes == 1) {
        add_product<BothStrips, true, true>(left, tile.strip_stride, right);
      } else {  // low * high, high * high, high * low: each keeps one side of the one before
        add_product<BothStrips, true, true>(left + kTileElements, tile.strip_stride, right);
        add_product<BothStrips, true, false>(left, tile.strip_stride, right);
        add_product<BothStrips, false, true>(left, tile.strip_stride, right + 2 * kTileElements);
      }
      vector_work();
      left += Format::kPlanes * kTileElements;
      right += Format::kPlanes * 2 * kTileElements;
    }
    for_each_sums<BothStrips>(
        tile, [&](auto sums, float* at) { tile_store<sums.value>(at, sums_bytes); });
  }
};

template <int Planes>
struct AmxEngine : TileProducts<Bf16Format<Planes>> {
  const AmxEngine& for_attention() const { return *this; }
};

using AmxInt8Engine = TileProducts<Int8Format<AmxShape<uint8_t>, AmxEngine<1>>>;

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
