// The right operand of a product, in any of the forms in which it may arrive.
#pragma once

#include <optional>

#include "tile.h"
#include "window.h"

// Weights are [parts, depth, columns] to their users, where a part is a group, a phase or a sample of a batch.
class Weights {
 public:
  enum class Form {
    kPanels,   // [parts, panels, depth, width]: words, or floats of 16 bits
    kRows,     // [parts, depth, columns], as a matrix product stores them
    kColumns,  // [parts, columns, channels, taps], as a convolution stores them
    kBlocks,   // [1, panels, words, width] of codes, with "scales" and "offsets" of [panels, blocks, width]
    kPatches,  // an image, whose windows are the rows: "patch_window" slides over it, to the places of "patch_shape"
  };

  // Some of a panel's depth: a range of channels in each of a range of taps.
  struct Block {
    int64_t part, panel, tap, taps, channel, channels;
    int64_t depth() const { return taps * channels; }
  };

  Weights(const Call& call, int64_t parts, int64_t taps, int64_t channels, int64_t columns);

  int64_t width, panels;

  // Whether `fetch` has to make the panel, which it then does in `scratch`.
  bool is_staged() const { return form_ != Form::kPanels || array_.item_bytes() != 4; }

  // Whether a block must have all the taps. If not, it must have one tap or all the channels.
  bool keeps_taps_together() const { return form_ == Form::kColumns; }

  // The block as [depth, width] words.
  const char* fetch(const Block& block, float* scratch) const;

  // For up to kThinRows rows of floats, and a block of one tap of packed floats. The sums are [count, width].
  static constexpr int kThinRows = 4;
  bool is_packed() const { return form_ == Form::kPanels; }
  void multiply_thin(const Block& block, const char* const* rows, int64_t count, float* sums) const;

  // How to prefetch `block` during a product of `rows` and `depth`.
  Ahead ahead(const Block& block, int64_t rows, int64_t depth) const;

 private:
  const char* address(const Block& block) const;
  void widen_panel(const Block& block, float* to) const;
  void copy_rows(const Block& block, float* to) const;
  void copy_patches(const Block& block, float* to) const;
  void transpose_columns(const Block& block, float* to) const;
  template <int Bits>
  void dequantize(const Block& block, float* to) const;

  Array array_;
  Form form_;
  std::optional<Window> window_;
  int64_t taps_, channels_, columns_, item_bytes_;
  int64_t bits_ = 0, block_size_ = 0, blocks_ = 0;
  const float *scales_ = nullptr, *offsets_ = nullptr;
};

// Code `at` of those in each word. Byte b holds codes b, b + 4 and so on, so that one mask gives four that follow.
template <int CodeBits>
constexpr int code_shift(int at) {
  return at % 4 * 8 + at / 4 * CodeBits;
}
