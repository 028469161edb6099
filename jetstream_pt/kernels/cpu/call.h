// How a kernel is declared and how it reads its arguments. Kernels know nothing of XLA or Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <new>
#include <stdexcept>
#include <type_traits>

namespace jpt {

using Size = int64_t;

constexpr Size CeilDiv(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size RoundUp(Size a, Size b) { return CeilDiv(a, b) * b; }

// Carried as uint16, because XLA widens whole bfloat16 arrays around some of its own operations.
enum class BFloat16 : uint16_t {};

// In the order of TYPES in library.py.
enum class Type : int32_t { kFloat32, kBFloat16, kInt8, kInt32, kUint32, kInt16, kOther };

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>      ? Type::kFloat32
                         : std::is_same_v<T, BFloat16> ? Type::kBFloat16
                         : std::is_same_v<T, int8_t>   ? Type::kInt8
                         : std::is_same_v<T, int16_t>  ? Type::kInt16
                         : std::is_same_v<T, int32_t>  ? Type::kInt32
                         : std::is_same_v<T, uint32_t> ? Type::kUint32
                                                       : Type::kOther;

constexpr int kMaxRank = 5;
constexpr Size kAny = -1;

struct Tensor {
  void* data;
  Type type;
  int32_t rank;
  Size shape[kMaxRank];
};

// A dense row-major array whose type and shape have been checked.
template <class T>
struct Array {
  T* data;
  const Size* shape;
  T& operator[](Size index) const { return data[index]; }
  T* Row(Size row) const { return data + row * shape[1]; }
};

// Throws; the caller of the kernel gets the message as an error.
[[noreturn]] __attribute__((format(printf, 1, 2))) void Fail(const char* format, ...);

// Returns `value` if low <= value <= high.
inline Size InRange(const char* what, Size value, Size low, Size high) {
  using Long = long long;
  if (value < low || value > high) Fail("%s is %lld, outside [%lld, %lld]", what, Long(value), Long(low), Long(high));
  return value;
}

struct Call {
  const Tensor* inputs;
  Size num_inputs;
  const Tensor* outputs;
  Size num_outputs;
  const double* numbers;  // Static settings.
  Size num_numbers;

  // `shape` may hold kAny.
  template <class T>
  Array<const T> Input(Size index, std::initializer_list<Size> shape) const {
    const Tensor& tensor = Checked(false, index, kTypeOf<T>, shape);
    return {static_cast<const T*>(tensor.data), tensor.shape};
  }
  template <class T>
  Array<T> Output(Size index, std::initializer_list<Size> shape) const {
    const Tensor& tensor = Checked(true, index, kTypeOf<T>, shape);
    return {static_cast<T*>(tensor.data), tensor.shape};
  }
  // An int32 scalar input within [low, high].
  Size Scalar(Size index, const char* what, Size low, Size high) const {
    return InRange(what, Input<int32_t>(index, {})[0], low, high);
  }
  Type InputType(Size index) const { return inputs[InRange("an input's index", index, 0, num_inputs - 1)].type; }
  double Number(Size index) const { return numbers[InRange("a setting's index", index, 0, num_numbers - 1)]; }
  Size Integer(Size index, const char* what, Size low, Size high) const;

 private:
  const Tensor& Checked(bool output, Size index, Type type, std::initializer_list<Size> shape) const;
};

// Uninitialized working memory on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(Size count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }
  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

struct Kernel {
  Kernel(const char* name, void (*run)(const Call&));
  const char* name;
  void (*run)(const Call&);
  const Kernel* next;
};

// JPT_KERNEL(name) { ... } defines a kernel that takes `call`, and registers it.
#define JPT_KERNEL(name)                                       \
  static void Run_##name(const ::jpt::Call& call);             \
  static const ::jpt::Kernel kernel_##name(#name, Run_##name); \
  static void Run_##name(const ::jpt::Call& call)

}  // namespace jpt

#define JPT_EXPORT extern "C" __attribute__((visibility("default")))

// Returns null, or an error message that lasts until this thread's next call.
JPT_EXPORT const char* jpt_run(const char* name, size_t name_size, const jpt::Call* call);
