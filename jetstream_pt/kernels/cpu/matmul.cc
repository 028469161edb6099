// Cuts a product into tiles, and shares them among the threads.
#include "matmul.h"

#include "threads.h"
#include "tile.h"

namespace jpt {
namespace {

// Activations that are multiplied by one panel after another should stay in the L2 cache.
constexpr Size kBlockBytes = 192 << 10;
// Fewer weights than this are not worth handing to another thread.
constexpr Size kMinTaskWeights = 16 << 10;

// Cuts `rows` into as few parts of at most `most` as possible, all nearly equal.
void CutEvenly(Rows rows, Size most, std::vector<Rows>& parts) {
  for (Size left = CeilDiv(rows.count, most); left > 0; --left) {
    const Size count = CeilDiv(rows.count, left);
    parts.push_back({rows.first, count, rows.matrix});
    rows.first += count, rows.count -= count;
  }
}

// Copies a row to `out` in the order of a matrix's inputs.
const float* InOrder(const float* row, const Weights& w, Size matrix, float* out) {
  const int32_t* order = w.order + matrix * w.inputs;
  const uint32_t width = w.width;
  for (Size i = 0, inputs = w.inputs; i < inputs; ++i) out[i] = uint32_t(order[i]) < width ? row[order[i]] : 0;
  return out;
}

// Whether two stacks take the same prepared rows. GPTQ gives one order to the matrices that read one input.
bool PrepareAlike(const Weights& a, const Weights& b, const std::vector<Rows>& runs) {
  if (!(a.format == b.format) || a.inputs != b.inputs || !a.order != !b.order) return false;
  return !a.order || std::all_of(runs.begin(), runs.end(), [&](const Rows& run) {
    const Size start = run.matrix * a.inputs;
    return std::equal(a.order + start, a.order + start + a.inputs, b.order + start);
  });
}

// The rows of a product, cut into tiles and in the form that the scheme multiplies.
template <class Scheme>
class Multiplier {
 public:
  Multiplier(const float* x, const Size* sources, const std::vector<Rows>& runs, const Weights& like)
      : cuts_(like),
        width_(cuts_.chunks * kChunk),
        rows_(runs.back().first + runs.back().count),
        prepared_(rows_ * width_),
        groups_(rows_ * cuts_.groups) {
    // Folding needs more registers. Among many rows, short tiles that spill nothing are a tenth faster.
    constexpr Size kRows = kRegisters == 16 ? kTileRows / Scheme::kFolds : kTileRows;
    // Below 8 full tiles a block, fetching the weights again costs more than missing the cache.
    const Size most = std::max<Size>(8 * kTileRows, kBlockBytes / (width_ * sizeof(T))) / kRows;
    for (const Rows& run : runs) {
      const Size before = tiles_.size();
      CutEvenly(run, run.count > kTileRows ? kRows : kTileRows, tiles_);
      CutEvenly({before, Size(tiles_.size()) - before, run.matrix}, most, blocks_);
    }
    ParallelFor(tiles_.size(), 1, [&](Size begin, Size end) {
      std::vector<float> ordered(like.order ? like.inputs : 0);
      for (const Rows* tile = &tiles_[begin]; tile != tiles_.data() + end; ++tile) {
        for (Size r = 0, row = tile->first; r < tile->count; ++r, ++row) {
          const float* source = x + (sources ? sources[row] : row) * like.width;
          if (like.order) source = InOrder(source, like, tile->matrix, ordered.data());
          PrepareRow<Scheme>(source, like, cuts_, tile->count, prepared_ + tile->first * width_ + r * kChunk,
                             groups_ + tile->first * cuts_.groups + r);
        }
      }
    });
  }

  void Run(const Product* products, Size num_products) const {
    Size panels = 0;
    for (Size i = 0; i < num_products; ++i) panels += products[i].weights->panels;
    ParallelFor(blocks_.size() * panels, kMinTaskWeights / (width_ * kPanel), [&](Size begin, Size end) {
      while (begin < end) {
        const Product* product = products;
        Size panel = begin % panels;
        while (panel >= product->weights->panels) panel -= product++->weights->panels;
        const Size count = std::min(end - begin, product->weights->panels - panel);
        RunPanels(blocks_[begin / panels], *product, panel, count);
        begin += count;
      }
    });
  }

 private:
  using T = typename Scheme::Activation;

  void RunPanels(const Rows& block, const Product& product, Size panel, Size count) const {
    const Weights& w = *product.weights;
    const Rows* tiles = &tiles_[block.first];
    // Several tiles each fetch their share of the next panel, so that memory never stands idle.
    const Size step = CeilDiv(4 * kPanel, block.count);
    const Size start = block.count > 1 ? 4 * kPanel * w.words : kStreams * kPageBytes;
    for (const Size end = panel + count; panel < end; ++panel) {
      for (Size i = 0; i < block.count; ++i) {
        const Size row = tiles[i].first;
        WithConstant<kTileRows>(tiles[i].count, [&](auto r) {
          Tile<Scheme, r>(prepared_ + row * width_, groups_ + row * cuts_.groups, cuts_, w, block.matrix, panel,
                          {start + i * step * w.words, step}, product.out + row * w.outputs);
        });
      }
    }
  }

  const Cuts cuts_;
  const Size width_, rows_;
  const Scratch<T> prepared_;
  const Scratch<Group> groups_;
  std::vector<Rows> tiles_, blocks_;  // A block is a range of tiles.
};

template <class Scheme>
void MultiplyAs(const float* x, const Size* sources, const std::vector<Rows>& runs, const Product* products,
                Size count) {
  Multiplier<Scheme>(x, sources, runs, *products->weights).Run(products, count);
}

auto Choose(const Format& format) {
  if (format.bits == 32) return MultiplyAs<Float32>;
  if (format.bits == 16) return MultiplyAs<Half>;
  if (format.floating) return format.bits == 8 ? MultiplyAs<Float8> : MultiplyAs<Float4By16>;
  // Without a byte dot product, int8 activations travel as int16.
  if constexpr (kQuads != Quads::kNone) {
    if (format.int8_activations) return format.bits == 8 ? MultiplyAs<Int8By8> : MultiplyAs<Int4By8>;
  }
  return format.bits == 8 ? MultiplyAs<Int8By16> : MultiplyAs<Int4By16>;
}

}  // namespace

void Multiply(const float* x, const Size* sources, const std::vector<Rows>& runs,
              const std::vector<Product>& products) {
  if (runs.empty()) return;
  // Neighbours of one format share their prepared activations and a parallel loop.
  for (size_t begin = 0, end = 0; begin < products.size(); begin = end) {
    const Weights& first = *products[end++].weights;
    while (end < products.size() && PrepareAlike(first, *products[end].weights, runs)) ++end;
    Choose(first.format)(x, sources, runs, &products[begin], end - begin);
  }
}

}  // namespace jpt
