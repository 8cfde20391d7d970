#include "brickwork/types.h"

#include <ostream>

#include "core/fail.h"

namespace brickwork {
namespace {

struct DTypeFacts {
  const char* name;
  int bytes;
};

// In the order of the enumeration.
constexpr DTypeFacts kDTypes[] = {
    {"bool", 1},     {"uint8", 1},   {"uint16", 2},  {"uint32", 4},    {"uint64", 8},
    {"int8", 1},     {"int16", 2},   {"int32", 4},   {"int64", 8},     {"float16", 2},
    {"bfloat16", 2}, {"float32", 4}, {"float64", 8}, {"complex64", 8}, {"complex128", 16},
};

}  // namespace

int element_size(DType dtype) { return kDTypes[static_cast<int>(dtype)].bytes; }

void Dims::push_back(std::int64_t value) {
  if (rank_ == kMaxRank) fail("shape", "expected at most ", kMaxRank, " dimensions, got more after ", *this);
  values_[rank_++] = value;
}

std::int64_t Dims::product() const {
  if (std::find(begin(), end(), 0) != end()) return 0;
  std::int64_t result = 1;
  for (const std::int64_t value : *this) {
    if (__builtin_mul_overflow(result, value, &result)) {
      fail("shape", "expected fewer than 2^63 elements, got ", *this);
    }
  }
  return result;
}

std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << kDTypes[static_cast<int>(dtype)].name;
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.index : out << "cpu";
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '(';
  for (int axis = 0; axis < dims.rank(); ++axis) out << (axis > 0 ? ", " : "") << dims[axis];
  return out << (dims.rank() == 1 ? ",)" : ")");
}

}  // namespace brickwork
