#include "support/elements.h"

#include <algorithm>

namespace brickwork::test {
namespace {

const std::byte* bytes_of(const Element& element) {
  return reinterpret_cast<const std::byte*>(element.data());
}
bool is_signed(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kInt64; }

DType part_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

/// The bits of the significand, the implicit one included.
int precision(DType dtype) {
  if (dtype == DType::kFloat16) return 11;
  if (dtype == DType::kBFloat16) return 8;
  return part_of(dtype) == DType::kFloat32 ? 24 : 53;
}

Element wrapped(DType dtype, std::uint64_t bits) {
  if (dtype == DType::kBool) return {bits != 0 ? 1U : 0U};
  return {bits & ~std::uint64_t{0} >> (64 - 8 * element_size(dtype))};
}

int64_t sign_extended(DType dtype, const Element& element) {
  const int spare = 64 - 8 * element_size(dtype);
  return static_cast<int64_t>(element[0] << spare) >> spare;
}

double round_to_half(DType dtype, double value) {
  if (std::isnan(value)) return kNaN;
  if (value == 0 || std::isinf(value)) return value;
  const int lowest_exponent = dtype == DType::kFloat16 ? -14 : -126;
  const double step = std::ldexp(1.0, std::max(std::ilogb(value), lowest_exponent) + 1 - precision(dtype));
  const double rounded = std::nearbyint(value / step) * step;
  return dtype == DType::kFloat16 && std::abs(rounded) >= 0x1p16 ? rounded * kInfinity : rounded;
}

bool same_value(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

double draw_summable(DType dtype, int64_t terms, Random& random) {
  const int working = part_of(dtype) == DType::kFloat64 ? 53 : 24;
  const int bits = std::min<int>(precision(dtype), working - std::bit_width<std::uint64_t>(terms));
  const auto drawn = static_cast<int64_t>(random.bits());
  return static_cast<double>(drawn >> (63 - bits)) / static_cast<double>(int64_t{1} << (bits - 1));
}

Elements host_elements(Operand& operand) {
  const int bytes = element_size(operand.dtype());
  Elements stored(operand.shape().product());
  operand.for_each_inside([&](const Place& place, const std::byte* address) {
    stored[operand.index(place)] = read_element(address, bytes);
  });
  return stored;
}

}  // namespace

Element read_element(const std::byte* from, int bytes) {
  if (bytes == 1) return {read_as<std::uint8_t>(from)};
  if (bytes == 2) return {read_as<std::uint16_t>(from)};
  if (bytes == 4) return {read_as<std::uint32_t>(from)};
  return bytes == 8 ? Element{read_as<std::uint64_t>(from)} : read_as<Element>(from);
}

Number number_of(DType dtype, const Element& element) {
  if (is_signed(dtype)) return static_cast<double>(sign_extended(dtype, element));
  if (is_integral(dtype)) return static_cast<double>(element[0]);
  const DType part = part_of(dtype);
  return {decode(part, bytes_of(element)),
          is_complex(dtype) ? decode(part, bytes_of(element) + element_size(part)) : 0};
}

Element element_of(DType dtype, Number number) {
  if (is_integral(dtype)) return wrapped(dtype, static_cast<int64_t>(number.real()));
  Element element{};
  auto* bytes = reinterpret_cast<std::byte*>(element.data());
  const DType part = part_of(dtype);
  const double real = number.real();
  encode(part, precision(dtype) < 24 ? round_to_half(dtype, static_cast<float>(real)) : real, bytes);
  if (is_complex(dtype)) encode(part, number.imag(), bytes + element_size(part));
  return element;
}

Element compute(Arithmetic arithmetic, DType dtype, const Element& x, const Element& y) {
  const auto apply = [&](auto a, auto b) {
    if (arithmetic == Arithmetic::kAdd) return a + b;
    if (arithmetic == Arithmetic::kSubtract) return a - b;
    return arithmetic == Arithmetic::kMultiply ? a * b : a / b;
  };
  if (is_integral(dtype)) return wrapped(dtype, apply(x[0], y[0]));
  const Number a = number_of(dtype, x);
  const Number b = number_of(dtype, y);
  // A double holds over twice the bits of a float, so rounding twice is the same as rounding once.
  return element_of(dtype, is_complex(dtype) ? apply(a, b) : apply(a.real(), b.real()));
}

Element maximum(DType dtype, const Element& x, const Element& y) {
  if (is_signed(dtype)) return sign_extended(dtype, x) < sign_extended(dtype, y) ? y : x;
  if (is_integral(dtype)) return std::max(x, y);
  const double b = number_of(dtype, y).real();
  return std::isnan(b) || number_of(dtype, x).real() < b ? y : x;
}

std::vector<int64_t> ranks_in_rows(const Elements& elements, DType dtype, int64_t cols) {
  std::vector<int64_t> ranks(elements.size());
  std::vector<std::pair<double, int64_t>> row(cols);
  for (int64_t first = 0; first < std::ssize(elements); first += cols) {
    for (int64_t col = 0; col < cols; ++col) row[col] = {number_of(dtype, elements[first + col]).real(), col};
    std::ranges::sort(row, {}, [](const auto& cell) {
      const bool is_nan = std::isnan(cell.first);
      return std::tuple{!is_nan, is_nan ? 0.0 : -cell.first, cell.second};
    });
    for (int64_t rank = 0; rank < cols; ++rank) ranks[first + row[rank].second] = rank;
  }
  return ranks;
}

void Sums::add(int64_t at, const Element& term) {
  Element& sum = sums_[at];
  sum = is_integral(dtype_) ? compute(Arithmetic::kAdd, dtype_, sum, term)
                            : std::bit_cast<Element>(std::bit_cast<Number>(sum) + number_of(dtype_, term));
}

Elements Sums::rounded() const {
  Elements result = sums_;
  for (Element& sum : result) {
    if (!is_integral(dtype_) && (sum[0] | sum[1]) != 0) sum = element_of(dtype_, std::bit_cast<Number>(sum));
  }
  return result;
}

std::ostream& operator<<(std::ostream& out, Draw draw) {
  constexpr std::array kNames = {"any bits", "numbers", "negative numbers", "NaN and infinities", "ones"};
  return out << kNames[static_cast<int>(draw)];
}

Element draw_element(Draw draw, DType dtype, int64_t terms, Random& random) {
  if (draw == Draw::kOnes) return element_of(dtype, 1);
  if (dtype == DType::kBool) return {random.bits() % 4 / 3};
  if (draw == Draw::kAnyBits || is_integral(dtype)) {
    const Element bits = {random.bits(), random.bits()};
    return read_element(bytes_of(bits), element_size(dtype));
  }
  if (draw == Draw::kSpecial && !is_complex(dtype) && random.below(2 * terms + 8) == 0) {
    Element special = element_of(dtype, any_of(std::array{kNaN, kInfinity}, random));
    special[0] |= random.bits() % 2 << (8 * element_size(dtype) - 1);
    return special;
  }
  double real = draw_summable(dtype, terms, random);
  if (draw == Draw::kNegative) real = real == 0 ? -1 : -std::abs(real);
  if (is_complex(dtype)) return element_of(dtype, {real, draw_summable(dtype, terms, random)});
  Element element{};
  encode(dtype, real, reinterpret_cast<std::byte*>(element.data()));
  return element;
}

Elements fill_elements(Operand& operand, const std::function<Element(const Place&)>& element) {
  const int bytes = element_size(operand.dtype());
  operand.for_each_inside(
      [&](const Place& place, std::byte* address) { std::memcpy(address, element(place).data(), bytes); });
  operand.upload();
  return host_elements(operand);
}

Elements fill_elements(Operand& operand, Draw draw, int64_t terms, Random& random) {
  return fill_elements(operand,
                       [&](const Place&) { return draw_element(draw, operand.dtype(), terms, random); });
}

Elements downloaded_elements(Operand& operand) {
  operand.download();
  return host_elements(operand);
}

testing::AssertionResult holds_elements(Operand& operand, const Elements& expected, Match match) {
  const DType dtype = operand.dtype();
  const int bytes = element_size(dtype);
  operand.download();
  Mismatches mismatches;
  operand.for_each([&](const Place& place, const std::byte* address) {
    const Element wanted = operand.is_padding(place) ? Element{} : expected[operand.index(place)];
    const Element actual = read_element(address, bytes);
    if (actual[0] == wanted[0] && actual[1] == wanted[1]) return;
    const Number a = number_of(dtype, actual);
    const Number b = number_of(dtype, wanted);
    const bool needs_bits = match == Match::kBits || is_integral(dtype) || operand.is_padding(place);
    if (!same_value(a.imag(), b.imag())) {
      mismatches.add(place, a.imag(), b.imag());
    } else if (needs_bits || !same_value(a.real(), b.real())) {
      mismatches.add(place, a.real(), b.real());
    }
  });
  const testing::AssertionResult result = mismatches.result(operand.view().values.shape.product());
  return result ? operand.surroundings_untouched() : result;
}

}  // namespace brickwork::test
