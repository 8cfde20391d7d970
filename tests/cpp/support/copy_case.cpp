#include "support/copy_case.h"

#include <array>

namespace brickwork::test {
namespace {

using Element = std::array<std::uint64_t, 2>;

Element read_element(const std::byte* from, int bytes) {
  if (bytes == 1) return {read_as<std::uint8_t>(from)};
  if (bytes == 2) return {read_as<std::uint16_t>(from)};
  if (bytes == 4) return {read_as<std::uint32_t>(from)};
  return bytes == 8 ? Element{read_as<std::uint64_t>(from)} : read_as<Element>(from);
}

/// For messages.
double low_word(const Element& element) { return static_cast<std::uint32_t>(element[0]); }

}  // namespace

std::ostream& operator<<(std::ostream& out, const CopyCase& test) {
  out << test.dtype << ' ' << test.shape << " from " << test.x;
  if (test.x_batch) out << " of batch " << *test.x_batch;
  return out << " to " << test.out << (test.has_fill ? ", with a fill" : "");
}

void CopyTest::check(const CopyCase& test) {
  if (failed_enough()) return;
  const int bytes = element_size(test.dtype);
  const Dims batch = batch_of(test.shape);
  const Dims x_batch = test.x_batch.value_or(batch);
  Operand x(with_matrix(x_batch, test.shape[-2], test.shape[-1]), test.dtype, test.x, device(), random);
  Operand out(test.shape, test.dtype, test.out, device(), random);

  std::array<std::byte, sizeof(Element)> fill{};
  if (test.has_fill) write_as(fill.data(), Element{random.bits(), random.bits()});
  std::vector<const std::byte*> sources(x.shape().product(), fill.data());
  x.for_each([&](const Place& place, std::byte* address) {
    if (x.is_padding(place)) return;
    const Element element = {random.bits(), random.bits()};
    std::memcpy(address, element.data(), bytes);
    sources[x.index(place)] = address;
  });
  x.upload();
  copy(x.view(), out.view(), test.has_fill ? fill.data() : nullptr, poisoned_context());

  out.download();
  Mismatches mismatches;
  out.for_each([&](const Place& place, const std::byte* address) {
    Element expected{};
    if (!out.is_padding(place)) {
      const int64_t matrix = test.x_batch ? broadcast_index(x_batch, batch, place.matrix) : place.matrix;
      expected = read_element(sources[x.index({matrix, place.row, place.col})], bytes);
    }
    const Element actual = read_element(address, bytes);
    if (actual != expected) mismatches.add(place, low_word(actual), low_word(expected));
  });
  EXPECT_TRUE(mismatches.result(out.view().values.shape.product())) << test;
  EXPECT_TRUE(out.surroundings_untouched()) << test;
}

}  // namespace brickwork::test
