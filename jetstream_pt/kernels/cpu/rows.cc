// Kernels that treat each token alone. XLA could, but its results change with the shape of the batch.
#include <cmath>
#include <vector>

#include "gate.h"
#include "threads.h"

namespace jpt {
namespace {

// Elements that take about as long as handing a task to another thread.
constexpr Size kGrain = 4096;

// x, weights, layer, live. Numbers: epsilon. A row may hold several groups of the weights' width.
JPT_KERNEL(rms_norm) {
  const auto x = call.Input<float>(0, {kAny, kAny});
  const auto weights = call.Input<float>(1, {kAny, kAny});
  const auto out = call.Output<float>(0, {x.shape[0], x.shape[1]});
  const Size width = InRange("the norm's width", weights.shape[1], 1, x.shape[1]);
  if (x.shape[1] % width) Fail("a norm of width %d does not divide rows of %d", int(width), int(x.shape[1]));
  const float* weight = weights.Row(call.Scalar(2, "the layer", 0, weights.shape[0] - 1));
  const Size live = call.Scalar(3, "the number of live rows", 0, x.shape[0]);
  const float epsilon = call.Number(0);
  ParallelFor(live * x.shape[1] / width, 2 * kGrain / width, [&](Size begin, Size end) {
    for (Size start = begin * width; start < end * width; start += width) {
      Floats squares{};
      for (Size i = 0; i < width; i += kLanes) {
        const Floats values = Load(&x[start + i], width - i);
        squares = MulAdd(values, values, squares);
      }
      const float scale = 1 / std::sqrt(SumOf(squares) / width + epsilon);
      for (Size i = 0; i < width; i += kLanes) {
        Store(&out[start + i], Load(&x[start + i], width - i) * scale * Load(weight + i, width - i), width - i);
      }
    }
  });
}

// gate, up, live. Numbers: GELU or not.
JPT_KERNEL(gate) {
  const auto gate = call.Input<float>(0, {kAny, kAny});
  const auto up = call.Input<float>(1, {gate.shape[0], gate.shape[1]});
  const auto out = call.Output<float>(0, {gate.shape[0], gate.shape[1]});
  const Size live = call.Scalar(2, "the number of live rows", 0, gate.shape[0]);
  const bool gelu = call.Number(0) != 0;
  ParallelFor(live * gate.shape[1], kGrain,
              [&](Size begin, Size end) { Gate(&gate[begin], &up[begin], gelu, end - begin, &out[begin]); });
}

// x, live. Numbers: the cap.
JPT_KERNEL(soft_cap) {
  const auto x = call.Input<float>(0, {kAny, kAny});
  const auto out = call.Output<float>(0, {x.shape[0], x.shape[1]});
  const Size live = call.Scalar(1, "the number of live rows", 0, x.shape[0]);
  const float cap = call.Number(0);
  ParallelFor(live * x.shape[1], kGrain, [&](Size begin, Size end) {
    for (Size i = begin; i < end; i += kLanes) Store(&out[i], SoftCap(Load(&x[i], end - i), cap), end - i);
  });
}

// positions, frequencies -> cosines, then sines. Numbers: their scale.
JPT_KERNEL(rotation) {
  const auto positions = call.Input<int32_t>(0, {kAny});
  const auto frequencies = call.Input<float>(1, {kAny});
  const Size half = frequencies.shape[0];
  const auto out = call.Output<float>(0, {positions.shape[0], 2 * half});
  const float scale = call.Number(0);
  ParallelFor(positions.shape[0], 8, [&](Size begin, Size end) {
    for (Size token = begin; token < end; ++token) {
      for (Size i = 0; i < half; ++i) {
        const float angle = float(positions[token]) * frequencies[i];
        out.Row(token)[i] = scale * std::cos(angle);
        out.Row(token)[half + i] = scale * std::sin(angle);
      }
    }
  });
}

// logits, live -> the best experts, the lower index first on a tie, and their weights. Numbers: normalize or not.
JPT_KERNEL(route) {
  const auto logits = call.Input<float>(0, {kAny, kAny});
  const auto choices = call.Output<int32_t>(0, {logits.shape[0], kAny});
  const Size experts = logits.shape[1], top_k = InRange("top_k", choices.shape[1], 1, experts);
  const auto weights = call.Output<float>(1, {logits.shape[0], top_k});
  const Size live = call.Scalar(1, "the number of live rows", 0, logits.shape[0]);
  const bool normalize = call.Number(0) != 0;
  ParallelFor(live, kGrain / experts / top_k, [&](Size begin, Size end) {
    std::vector<char> taken;
    for (Size token = begin; token < end; ++token) {
      const float* row = logits.Row(token);
      int32_t* chosen = choices.Row(token);
      taken.assign(experts, false);
      for (Size k = 0; k < top_k; ++k) {
        Size best = -1;
        for (Size i = 0; i < experts; ++i) best = !taken[i] && (best < 0 || row[i] > row[best]) ? i : best;
        taken[chosen[k] = best] = true;
      }
      float total = 0;
      for (Size i = 0; i < experts; ++i) total += taken[i] || !normalize ? std::exp(row[i] - row[chosen[0]]) : 0;
      for (Size k = 0; k < top_k; ++k) weights.Row(token)[k] = std::exp(row[chosen[k]] - row[chosen[0]]) / total;
    }
  });
}

}  // namespace
}  // namespace jpt
