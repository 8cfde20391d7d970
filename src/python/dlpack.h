// The part of DLPack's C interface, major version 1, that the binding reads.
#pragma once

#include <cstdint>

namespace brickwork::dlpack {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::int32_t kCpu = 1;
constexpr std::int32_t kCuda = 2;

enum class TypeCode : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  TypeCode type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

/// Its functions need the GIL. They return 0, or set a Python exception.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  /// The same table for an earlier version, or null.
  const ExchangeTable* previous;
  void* functions_for_owned_tensors[3];
  int (*view_tensor)(void* object, Tensor* view);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace brickwork::dlpack
