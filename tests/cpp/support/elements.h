// Elements of any dtype as bits, for results that are checked exactly.
//
// Sums are exact too: their terms are drawn so that no order of addition rounds in the working precision. The
// one rounding to the output's dtype then has one right result.
#pragma once

#include <complex>

#include "support/operand.h"

namespace brickwork::test {

inline constexpr std::array kAllTypes = {
    DType::kBool,     DType::kUInt8,   DType::kUInt16,  DType::kUInt32,    DType::kUInt64,
    DType::kInt8,     DType::kInt16,   DType::kInt32,   DType::kInt64,     DType::kFloat16,
    DType::kBFloat16, DType::kFloat32, DType::kFloat64, DType::kComplex64, DType::kComplex128};
inline constexpr std::array kOneTypePerSize = {DType::kUInt8, DType::kBFloat16, DType::kFloat32,
                                               DType::kInt64, DType::kComplex128};
inline constexpr std::array kIrregularMemories = {
    Memory::kPitched,  Memory::kMisaligned, Memory::kStrided, Memory::kColumnMajor, Memory::kReversed,
    Memory::kRepeated, Memory::kOneElement, Memory::kOneRow,  Memory::kOneColumn};

inline bool is_integral(DType dtype) { return dtype < DType::kFloat16; }
inline bool is_complex(DType dtype) { return dtype > DType::kFloat64; }
/// Outputs cannot repeat elements.
inline Memory writable(Memory memory) { return memory < Memory::kRepeated ? memory : Memory::kContiguous; }

template <class Choices>
auto any_of(const Choices& choices, Random& random) {
  return choices[random.below(choices.size())];
}

/// Zero beyond the dtype's size.
using Element = std::array<std::uint64_t, 2>;
/// A batch of matrices in row-major order.
using Elements = std::vector<Element>;
using Number = std::complex<double>;

Element read_element(const std::byte* from, int bytes);
Number number_of(DType dtype, const Element& element);
/// Rounds to nearest even, half types by way of float32. Integers wrap around.
Element element_of(DType dtype, Number number);

/// As the library defines them. Floats round once, in `dtype`.
Element compute(Arithmetic arithmetic, DType dtype, const Element& x, const Element& y);
Element maximum(DType dtype, const Element& x, const Element& y);
/// Each element's place in its row when that is sorted downwards, with NaN first and equals kept in order.
std::vector<int64_t> ranks_in_rows(const Elements& elements, DType dtype, int64_t cols);

/// Sums in a type that is wide enough to be exact.
class Sums {
 public:
  Sums(DType dtype, int64_t count) : dtype_(dtype), sums_(count) {}
  void add(int64_t at, const Element& term);
  Elements rounded() const;

 private:
  DType dtype_;
  /// Numbers, unless the dtype is integral.
  Elements sums_;
};

/// What to fill an input with. Integers take all their bits unless they are ones.
enum class Draw : std::uint8_t {
  kAnyBits,
  /// With as many bits as an exact sum allows.
  kSummable,
  /// The same, all below zero.
  kNegative,
  /// The same, with a few NaN and infinities if the dtype is a float.
  kSpecial,
  kOnes,
};

std::ostream& operator<<(std::ostream& out, Draw draw);
/// `terms` is the most elements in one sum.
Element draw_element(Draw draw, DType dtype, int64_t terms, Random& random);

/// Stores `element(place)` outside the padding and uploads it. Returns what was stored, 0 where absent.
Elements fill_elements(Operand& operand, const std::function<Element(const Place&)>& element);
Elements fill_elements(Operand& operand, Draw draw, int64_t terms, Random& random);
Elements downloaded_elements(Operand& operand);

enum class Match : std::uint8_t {
  kBits,
  /// Any NaN matches any other, and so does any zero.
  kValue,
};

/// Downloads and compares. The padding must be zero, and the surroundings untouched.
testing::AssertionResult holds_elements(Operand& operand, const Elements& expected, Match match);

}  // namespace brickwork::test
