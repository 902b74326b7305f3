// Weights in blocks of 2, 4 or 8 bits, times an input that is rounded to 8 bits in the same blocks.
#include "blocks.h"

#include <bit>

#include "kernels.h"
#include "pool.h"
#include "processor.h"
#include "tile.h"
#include "window.h"

#ifdef HAS_QUADS
namespace {

constexpr int64_t kRows = 96;      // that are rounded at once
constexpr int64_t kManyRows = 12;  // from here on, it pays to unpack a panel once for all of them

void round_row(const float* x, int64_t count, int64_t blocks, int64_t block_size, const RoundedRows& rows,
               int64_t row) {
  int8_t* const codes = rows.codes + row * blocks * block_size;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = block * block_size, last = first + block_size;
    const auto value = [&](int64_t at) { return at < count ? read(x + at, lanes_of(count - at)) : Floats{}; };
    const auto higher = [](Ints a, Ints b) { return a > b ? a : b; };  // as whole numbers, NaN is above infinity
    Ints top{}, sum{};
    for (int64_t at = first; at < last; at += kLanes) top = higher(top, Ints(magnitude(value(at))));
    const float largest = std::bit_cast<float>(across_lanes(top, higher)), inverse = largest > 0 ? 127 / largest : 0;
    for (int64_t at = first; at < last; at += kLanes) {
      const Floats code = smaller(larger(value(at) * inverse, splat(-127.f)), splat(127.f)) + kRounder;
      const Ints whole = Ints(code) - Ints(splat(kRounder));
      narrow(codes + at, whole), sum += whole;
    }
    rows.blocks[block * rows.stride + row] = {largest < kInfinity ? largest / 127 : __builtin_nanf(""),
                                              across_lanes(sum, [](Ints a, Ints b) { return a + b; })};
  }
}

template <int CodeBits>
INLINE Ints quads_of(Bits word, int shift) {
  return Ints(word >> shift & ((1u << CodeBits) - 1) * 0x01010101u);
}

#define EACH_ROW \
  UNROLL         \
  for (int r = 0; r < Rows; ++r)
#define EACH_VECTOR \
  UNROLL            \
  for (int v = 0; v < Vectors; ++v)

template <int CodeBits, bool Vnni, int Rows, int Vectors>
void multiply_tile(const BlockPanel& panel, int64_t column, const RoundedRows& rows, int64_t row, float* result) {
  const BlockPanel p = panel;
  const int64_t depth = p.blocks * p.block_size, stride = rows.stride;
  const int32_t middle = p.offsets ? 0 : p.middle;
  const uint32_t* codes = p.codes + column / kLanes * p.vector_step;
  const int8_t* input = rows.codes + row * depth;
  const Rounded* own = rows.blocks + row;
  Floats totals[Rows][Vectors] = {};
  for (int64_t block = 0, at = 0; block < p.blocks; ++block, own += stride) {
    Ints sums[Rows][Vectors];
    EACH_ROW EACH_VECTOR sums[r][v] = splat(-middle * own[r].sum);
    const int64_t end = at + p.block_size;
    // Without VNNI, 32 products of short codes are summed in 16 bits first: 16 * 15 * 128 fits.
    while (!Vnni && CodeBits < 8 && Rows == 1 && at + 32 <= end) {
      Ints halves[Vectors] = {};
      UNROLL
      for (int word = 0; word < CodeBits; ++word, codes += p.word_step) {
        for (int v = 0; v < Vectors; v += kLine / kVectorBytes) prefetch(codes + v * p.vector_step, 4096);
        UNROLL
        for (int shift = 0; shift < 8; shift += CodeBits, at += 4) {
          const Ints quad = splat(load<int32_t>(input + at));
          EACH_VECTOR halves[v] =
              dot_half_quads(halves[v], quads_of<CodeBits>(load<Bits>(codes + v * p.vector_step), shift), quad);
        }
      }
      EACH_VECTOR sums[0][v] = dot_pairs(sums[0][v], halves[v], splat(0x10001));
    }
    for (; at < end; codes += p.word_step) {
      if constexpr (Rows == 1 || CodeBits < 8) EACH_VECTOR prefetch(codes + v * p.vector_step, 4096);
      UNROLL
      for (int shift = 0; shift < 8; shift += CodeBits, at += 4) {
        Ints quads[Vectors];
        EACH_VECTOR quads[v] = quads_of<CodeBits>(load<Bits>(codes + v * p.vector_step), shift);
        EACH_ROW {
          const Ints quad = splat(load<int32_t>(input + r * depth + at));
          EACH_VECTOR sums[r][v] =
              Vnni ? dot_quads(sums[r][v], quads[v], quad) : dot_small_quads(sums[r][v], quads[v], quad);
        }
      }
    }
    EACH_VECTOR {
      const int64_t place = block * p.width + column + v * kLanes;
      prefetch(p.scales, place * (p.scale_type == kF32 ? 4 : 2) + 1024);
      const Floats scale = p.scale(place);
      if (p.offsets) {
        const Floats offset = -load(p.offsets + place);
        EACH_ROW totals[r][v] = multiply_add(multiply_add(offset, splat(float(own[r].sum)), to_floats(sums[r][v])),
                                             scale * own[r].scale, totals[r][v]);
      } else {
        EACH_ROW totals[r][v] = multiply_add(to_floats(sums[r][v]), scale * own[r].scale, totals[r][v]);
      }
    }
  }
  EACH_ROW EACH_VECTOR store(result + (row + r) * p.width + column + v * kLanes, totals[r][v]);
}

#undef EACH_ROW
#undef EACH_VECTOR

// Sums of both types stay in registers, so a tile has half the size of those in tile.cc.
template <int CodeBits, bool Vnni>
void multiply_panel(const BlockPanel& p, const RoundedRows& rows, float* result) {
  constexpr int kTall = 6, kVectors = kPanelVectors / 2;
  for (int64_t row = 0, height; row < rows.count; row += height) {
    height = rows.count - row >= kTall ? kTall : 1;
    for (int64_t column = 0, vectors; column < p.width; column += vectors * kLanes) {
      const int64_t left = (p.width - column) / kLanes;
      vectors = height == 1 && left == kPanelVectors ? left : left >= kVectors ? kVectors : 1;
      const auto tile = height == kTall       ? (vectors == 1 ? multiply_tile<CodeBits, Vnni, kTall, 1>
                                                              : multiply_tile<CodeBits, Vnni, kTall, kVectors>)
                        : vectors == 1        ? multiply_tile<CodeBits, Vnni, 1, 1>
                        : vectors == kVectors ? multiply_tile<CodeBits, Vnni, 1, kVectors>
                                              : multiply_tile<CodeBits, Vnni, 1, kPanelVectors>;
      tile(p, column, rows, row, result);
    }
  }
}

// The panel with float scales and a byte for each code, and with each vector of columns in one run of memory.
template <int CodeBits>
BlockPanel unpacked(const BlockPanel p, bool is_signed, uint32_t* codes, float* scales) {
  const int64_t quads = p.blocks * p.block_size / 4;
  const uint32_t shifted = is_signed ? (128 - p.middle) * 0x01010101u : 0, sign = is_signed ? 0x80808080u : 0;
  const uint32_t* from = p.codes;
  for (int64_t quad = 0; quad < quads; quad += 8 / CodeBits) {
    for (int64_t column = 0; column < p.width; column += kLanes, from += kLanes) {
      prefetch(from, 4096);
      UNROLL
      for (int part = 0; part < 8 / CodeBits; ++part) {
        const Bits bytes = Bits(quads_of<CodeBits>(load<Bits>(from), part * CodeBits));
        store(codes + column * quads + (quad + part) * kLanes, (bytes + shifted) ^ sign);
      }
    }
  }
  for (int64_t at = 0; at < p.blocks * p.width; at += kLanes) store(scales + at, p.scale(at));
  return {codes, scales, kF32, p.offsets, p.middle, p.width, p.blocks, p.block_size, kLanes, quads * kLanes};
}

}  // namespace

void multiply_blocks(const Call& call) {
  constexpr int64_t kOne[] = {1, 1, 1, 1, 1, 1, 0, 0, 0, 0}, kAny = Array::kAny;
  const Array input = call.operand("input").typed({kF32}), result = call.result();
  const Window w(call, kOne, input, result);
  const Epilogue epilogue(call, result, w.outputs);
  const int64_t bits = call.integer("bits"), block_size = call.integer("block_size");
  require((bits == 2 || bits == 4 || bits == 8) && block_size >= 16 && std::has_single_bit(uint64_t(block_size)),
          "the blocks are malformed");
  const Array codes = call.operand("weights").typed({kU32}).shaped({1, kAny, kAny, kAny});
  const int64_t blocks = divide_up(w.channels, block_size), depth = blocks * block_size, width = codes[3];
  require(width > 0 && width <= kPanelWidth && width % kLanes == 0, "the weights were packed for other instructions");
  const int64_t panels = divide_up(w.outputs, width), words = depth * bits / 32;
  codes.shaped({1, panels, words, width});
  const Array scales = call.operand("scales").typed({kF32, kF16, kBF16}).shaped({panels, blocks, width});
  const float* offsets = call.optional("offsets").shaped({panels, blocks, width}).floats();

  const int64_t places = w.places(), scale_bytes = scales.item_bytes();
  const bool vnni = call.integer("vnni"), has_matrix_unit = call.integer("matrix_unit");
  require(vnni ? processor_has(kLanes == 16 ? "avx512_vnni" : "avx_vnni") : bits < 8, "this needs VNNI");
  require(!has_matrix_unit || places < kManyRows || processor_has("amx"), "this needs AMX");
  const auto multiply_bytes = vnni ? multiply_panel<8, true> : multiply_panel<8, false>;
  const auto multiply = bits == 8 ? multiply_bytes
                        : vnni    ? (bits == 4 ? multiply_panel<4, true> : multiply_panel<2, true>)
                                  : (bits == 4 ? multiply_panel<4, false> : multiply_panel<2, false>);
  const auto unpack = bits == 8 ? unpacked<8> : bits == 4 ? unpacked<4> : unpacked<2>;
  if (!places) return;
  // An even number of equal runs of rows lets each of two threads round only its own.
  const int64_t runs = places <= kRows ? 1 : round_up(divide_up(places, kRows), 2);
  const int64_t most = places < kManyRows ? places : round_up(divide_up(places, runs), 16);
  const int threads = threads_for(call, double(places + 4) * double(depth * w.outputs) / (4 * kLanes));
  share_tasks(divide_up(places, most) * panels, threads, [&](Tasks& tasks) {
    const Scratch<int8_t> rounded_codes(most * depth);
    const Scratch<Rounded> rounded(most * blocks);
    const Scratch<float> sums(most * width), wide_scales(most < kManyRows ? 0 : blocks * width);
    const Scratch<uint32_t> bytes(most < kManyRows ? 0 : depth / 4 * width);
    RoundedRows rows{rounded_codes, rounded, 0, most};
    int64_t places_at[kRows];
    for (int64_t task, known = -1; tasks.take(task);) {
      const int64_t first = task / panels * most, at = task % panels, start = at * blocks * width;
      if (std::exchange(known, first) != first) {
        rows.count = 0;
        for_each_run(w.y.out_size, w.x.out_size, first, std::min(first + most, places),
                     [&](int64_t sample, int64_t row, int64_t leftmost, int64_t count) {
                       for (int64_t column = leftmost; column < leftmost + count; ++column, ++rows.count) {
                         places_at[rows.count] = w.result_offset(sample, row, column);
                         round_row(input.as<float>() + w.input_offset(sample, row, column), w.channels, blocks,
                                   block_size, rows, rows.count);
                       }
                     });
      }
      const BlockPanel panel{codes.as<uint32_t>() + at * words * width,
                             scales.bytes + start * scale_bytes,
                             scales.type,
                             offsets ? offsets + start : nullptr,
                             1 << (bits - 1),
                             width,
                             blocks,
                             block_size,
                             width,
                             kLanes};
      if (rows.count < kManyRows) {
        multiply(panel, rows, sums);
      } else {
        (has_matrix_unit ? multiply_block_tiles : multiply_bytes)(unpack(panel, has_matrix_unit, bytes, wide_scales),
                                                                  rows, sums);
      }
      epilogue.finish({sums, width, rows.count, places_at, at * width, std::min(width, w.outputs - at * width)});
    }
  });
}
#else
void multiply_blocks(const Call&) { refuse("these instructions cannot multiply bytes"); }
#endif
