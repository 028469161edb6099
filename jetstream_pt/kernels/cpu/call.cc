// The registry of kernels, their argument checks, and the library's C entry points.
#include "call.h"

#include <cstdarg>
#include <cstdio>
#include <string>
#include <string_view>

#include "threads.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jpt {
namespace {

const Kernel* last_kernel = nullptr;

std::string Describe(Type type, const Size* shape, Size rank) {
  static const char* const kNames[] = {"float32", "bfloat16", "int8", "int32", "uint32", "int16", "another type"};
  std::string text = std::string(kNames[static_cast<int>(type)]) + "[";
  for (Size i = 0; i < rank; ++i) text += (i ? ", " : "") + (shape[i] == kAny ? "any" : std::to_string(shape[i]));
  return text + "]";
}

}  // namespace

Kernel::Kernel(const char* name, void (*run)(const Call&)) : name(name), run(run), next(last_kernel) {
  last_kernel = this;
}

void Fail(const char* format, ...) {
  char message[256];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  throw std::invalid_argument(message);
}

Size Call::Integer(Size index, const char* what, Size low, Size high) const {
  const double value = Number(index);
  if (!(value > -1e18 && value < 1e18)) Fail("%s is %g", what, value);
  return InRange(what, static_cast<Size>(value), low, high);
}

const Tensor& Call::Checked(bool output, Size index, Type type, std::initializer_list<Size> shape) const {
  const char* side = output ? "output" : "input";
  if (index >= (output ? num_outputs : num_inputs)) Fail("%s %d is missing", side, int(index));
  const Tensor& tensor = (output ? outputs : inputs)[index];
  bool fits = tensor.type == type && tensor.rank == Size(shape.size());
  const Size* actual = tensor.shape;
  for (Size size : shape) fits = fits && (*actual++ == size || size == kAny);
  if (!fits) {
    Fail("%s %d must be %s, not %s", side, int(index), Describe(type, shape.begin(), shape.size()).c_str(),
         Describe(tensor.type, tensor.shape, tensor.rank).c_str());
  }
  return tensor;
}

}  // namespace jpt

const char* jpt_run(const char* name, size_t name_size, const jpt::Call* call) {
  const std::string_view wanted(name, name_size);
  try {
    const jpt::Kernel* kernel = jpt::last_kernel;
    while (kernel && wanted != kernel->name) kernel = kernel->next;
    if (!kernel) jpt::Fail("no such kernel; rebuild the package");
    const jpt::FlushDenormals flush;
    kernel->run(*call);
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = std::string(wanted) + ": " + error.what();
    return message.c_str();
  }
}

// Whether this processor can run the build of that name in setup.py.
JPT_EXPORT bool jpt_supports(const char* name) {
  const std::string_view isa(name);
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == "avx2") return avx2;
  if (isa == "avx512") return avx512;
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (isa == "avx512vnni") return vnni;
  // Intel's processors take longer over a bfloat16 dot product than over the two multiplications that it replaces.
  if (isa == "avx512bf16") return vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#elif defined(__aarch64__) && defined(__linux__)
  if (isa == "dotprod") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (isa == "dotprod") return true;
#endif
  return isa == "portable";
}
