#pragma once

#include "simd.h"

namespace jpt {

// out = activation(gate) * up. Both are g * sigmoid(z): SiLU with z = g, and tanh-GELU with a cubic in g.
inline void Gate(const float* gate, const float* up, bool gelu, Size count, float* out) {
  for (Size i = 0; i < count; i += kLanes) {
    const Floats g = Load(gate + i, count - i);
    const Floats z = gelu ? g * MulAdd(g * g, Splat(0.0713548163f), Splat(1.5957691216f)) : g;
    Store(out + i, g / (1.0f + Exp(-z)) * Load(up + i, count - i), count - i);
  }
}

}  // namespace jpt
