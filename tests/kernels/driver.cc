// Runs kernel calls from a pipe, so that the tests can reach builds that Python cannot load: sanitized, emulated
// or for another architecture. Every buffer is a heap block of its exact size. harness.py is the other end.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "call.h"
#include "threads.h"

using jpt::Size;

namespace {

template <class T>
std::vector<T> ReadVector() {
  Size bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
  std::vector<T> items(bytes / sizeof(T));
  if (bytes && std::fread(items.data(), bytes, 1, stdin) != 1) std::exit(1);
  return items;
}

template <class Bytes>
void Write(const Bytes& bytes) {
  const Size size = bytes.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  if (size) std::fwrite(bytes.data(), size, 1, stdout);
}

struct Buffers {
  std::vector<std::vector<Size>> headers;  // The type, then the shape.
  std::vector<std::vector<char>> data;

  void Read(Size count) {
    for (Size i = 0; i < count; ++i) headers.push_back(ReadVector<Size>()), data.push_back(ReadVector<char>());
  }
  std::vector<jpt::Tensor> Tensors() {
    std::vector<jpt::Tensor> tensors;
    for (size_t i = 0; i < data.size(); ++i) {
      tensors.push_back({data[i].data(), jpt::Type(headers[i][0]), int32_t(headers[i].size() - 1), {}});
      std::copy(headers[i].begin() + 1, headers[i].end(), tensors.back().shape);
    }
    return tensors;
  }
};

}  // namespace

int main() {
  for (;;) {
    const auto name = ReadVector<char>();
    const auto counts = ReadVector<Size>();  // Threads, inputs, outputs.
    const auto numbers = ReadVector<double>();
    Buffers inputs, outputs;
    inputs.Read(counts[1]), outputs.Read(counts[2]);
    jpt_set_threads(counts[0]);
    const auto in = inputs.Tensors();
    const auto run = [&](Buffers& results) {
      const auto out = results.Tensors();
      const jpt::Call call{in.data(), counts[1], out.data(), counts[2], numbers.data(), Size(numbers.size())};
      const char* error = jpt_run(name.data(), name.size(), &call);
      return std::string(error ? error : "");
    };
    // A second caller competes for the pool, as another device or engine would, and must get the same bits.
    Buffers twin = outputs;
    std::thread rival([&] { run(twin); });
    std::string error = run(outputs);
    rival.join();
    if (error.empty() && twin.data != outputs.data) error = "two callers at once got different results";
    Write(error);
    for (const auto& data : outputs.data) Write(data);
    std::fflush(stdout);
  }
}
