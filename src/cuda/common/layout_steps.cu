// The steps that build layouts and patterns, compiled for the GPU.
#include "core/document_steps.h"
#include "core/value_sources.h"
#include "cuda/common/for_each.cuh"

namespace brickwork::cuda {

template void for_each(const Queue&, int64_t, const WriteRowWords<GridSource>&);
template void for_each(const Queue&, int64_t, const WriteRowWords<RandomSource>&);
template void for_each(const Queue&, int64_t, const WriteRowWords<FullSource>&);
template void for_each(const Queue&, int64_t, const WriteRowWords<SetSource>&);
template void for_each(const Queue&, int64_t, const WriteRowWords<ProductSource>&);
template void for_each(const Queue&, int64_t, const MarkNonzero<std::uint8_t>&);
template void for_each(const Queue&, int64_t, const MarkNonzero<uint16_t>&);
template void for_each(const Queue&, int64_t, const MarkNonzero<uint32_t>&);
template void for_each(const Queue&, int64_t, const MarkNonzero<uint64_t>&);
template void for_each(const Queue&, int64_t, const WriteGrid&);
template void for_each(const Queue&, int64_t, const FindDifference&);
template void for_each(const Queue&, int64_t, const ClassifyWords<BandRule>&);
template void for_each(const Queue&, int64_t, const ClassifyWords<CombineRule>&);
template void for_each(const Queue&, int64_t, const ClassifyWords<StrideRule>&);
template void for_each(const Queue&, int64_t, const ClassifyWords<DocumentRule>&);
template void for_each(const Queue&, int64_t, const SortBlockIds&);
template void for_each(const Queue&, int64_t, const JoinIdRanges&);
template void for_each(const Queue&, int64_t, const MarkMask&);
template void for_each(const Queue&, int64_t, const KeepPartial&);
template void for_each(const Queue&, int64_t, const WriteBlockBits<BandRule>&);
template void for_each(const Queue&, int64_t, const WriteBlockBits<CombineRule>&);
template void for_each(const Queue&, int64_t, const WriteBlockBits<MaskRule>&);
template void for_each(const Queue&, int64_t, const WriteBlockBits<StrideRule>&);
template void for_each(const Queue&, int64_t, const WriteBlockBits<DocumentRule>&);
template void for_each(const Queue&, int64_t, const WriteMask&);
template void for_each(const Queue&, int64_t, const WriteGroupRows&);
template void for_each(const Queue&, int64_t, const WriteRowWords<CellSource>&);
template void for_each(const Queue&, int64_t, const MarkIndexed&);
template void for_each(const Queue&, int64_t, const SumGroups&);
template void for_each(const Queue&, int64_t, const ClearPadding&);

}  // namespace brickwork::cuda
