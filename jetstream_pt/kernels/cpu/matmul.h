// Products with packed weights.
//
// A matrix is cut into panels of kPanel outputs. A panel is [words][kPanel] of uint32, each word holding
// consecutive inputs of one output: one float32, two bfloat16, four 8-bit values plus 128, or eight 4-bit values plus 8
// (the first four in the bytes' low halves). So a vector lane is an output, and no sum ever crosses lanes. Inputs are
// padded with zeros to whole chunks. Scales are [panels][blocks][kPanel].
#pragma once

#include <vector>

#include "simd.h"

namespace jpt {

constexpr int kPanelVectors = kLanes == 4 && kRegisters == 32 ? 4 : 2;
constexpr Size kPanel = kPanelVectors * kLanes;
constexpr Size kChunk = 32;

struct Format {
  Size bits, block;  // A block of 0 is one scale per output.
  bool int8_activations;
  bool operator==(const Format& o) const {
    return bits == o.bits && block == o.block && int8_activations == o.int8_activations;
  }
};

// A stack of matrices.
struct Weights {
  // Reads matrix number `which` of a call: three inputs from `first_input` and four numbers from `first_number`.
  Weights(const Call& call, Size first_input, Size first_number, Size which, Size inputs);

  Format format;
  Size count, outputs, inputs, panels, words, blocks;
  const uint32_t* values;
  const float* scales = nullptr;
  const BFloat16* short_scales = nullptr;  // In place of `scales`.
  const float* bias = nullptr;             // [count][outputs]
};

// `count` rows of the result from `first`, all from matrix number `matrix` of the stack.
struct Rows {
  Size first, count, matrix;
};

struct Product {
  const Weights* weights;
  float* out;  // [rows][outputs]
};

// out[row] = x[sources ? sources[row] : row] @ weights.T + bias, for every product.
void Multiply(const float* x, const Size* sources, const std::vector<Rows>& runs, const std::vector<Product>& products);

}  // namespace jpt
