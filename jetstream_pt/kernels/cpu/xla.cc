// The one XLA FFI handler. It hands its buffers to the kernel that an attribute names.
#include <algorithm>
#include <string_view>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace jpt {
namespace {

namespace ffi = xla::ffi;

constexpr size_t kMaxBuffers = 32;

Type Convert(ffi::DataType type) {
  switch (type) {
    case ffi::F32: return Type::kFloat32;
    case ffi::U16: return Type::kBFloat16;
    case ffi::S8: return Type::kInt8;
    case ffi::S16: return Type::kInt16;
    case ffi::S32: return Type::kInt32;
    case ffi::U32: return Type::kUint32;
    default: return Type::kOther;
  }
}

Tensor Convert(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  if (shape.size() > kMaxRank) return {nullptr, Type::kOther, 0, {}};
  Tensor tensor{buffer.untyped_data(), Convert(buffer.element_type()), int32_t(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return tensor;
}

ffi::Error Dispatch(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, std::string_view kernel,
                    ffi::Span<const double> numbers) {
  if (inputs.size() + outputs.size() > kMaxBuffers) return ffi::Error::InvalidArgument("too many buffers");
  Tensor tensors[kMaxBuffers];
  Tensor* results = tensors + inputs.size();
  for (size_t i = 0; i < inputs.size(); ++i) tensors[i] = Convert(*inputs.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < outputs.size(); ++i) results[i] = Convert(**outputs.get<ffi::AnyBuffer>(i));
  const Call call{tensors, Size(inputs.size()), results, Size(outputs.size()), numbers.begin(), Size(numbers.size())};
  const char* error = jpt_run(kernel.data(), kernel.size(), &call);
  return error ? ffi::Error::InvalidArgument(error) : ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(
    kHandler, Dispatch,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("kernel").Attr<ffi::Span<const double>>(
        "numbers"));

}  // namespace
}  // namespace jpt

JPT_EXPORT XLA_FFI_Error* jpt_xla_handler(XLA_FFI_CallFrame* frame) { return jpt::kHandler(frame); }
