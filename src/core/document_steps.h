// The rule of a pattern in which tokens with equal ids attend, and the steps that prepare it. Two blocks
// share a pair if their sorted ids meet, which their ranges mostly rule out at once.
#pragma once

#include "core/pattern_steps.h"

namespace brickwork {

/// One row of ids for each matrix.
struct TokenIds {
  Operand ids;
  bool are_int64;

  BW_HOST_DEVICE int64_t at(const Matrix& matrix, int64_t token) const {
    const int64_t offset = matrix.offset + token * ids.col_stride;
    return are_int64 ? static_cast<const int64_t*>(ids.data)[offset]
                     : static_cast<const int32_t*>(ids.data)[offset];
  }
};

struct IdRange {
  int64_t lowest;
  int64_t highest;

  BW_HOST_DEVICE bool overlaps(const IdRange& other) const {
    return lowest <= other.highest && other.lowest <= highest;
  }
};

/// The ids of one block of tokens: one for each run of equal ones, in rising order.
struct BlockIds {
  IdRange range;
  const int64_t* sorted;
  int count;

  BW_HOST_DEVICE bool meets(const BlockIds& other) const {
    if (!range.overlaps(other.range)) return false;
    for (int i = 0, j = 0; i < count && j < other.count;) {
      if (sorted[i] == other.sorted[j]) return true;
      ++(sorted[i] < other.sorted[j] ? i : j);
    }
    return false;
  }
};

struct DocumentRule {
  TokenIds tokens;
  int block_shift;
  int64_t blocks_per_matrix;
  int64_t words_per_matrix;
  BlockIds* blocks;
  /// Of the 32 blocks of each word.
  IdRange* words;

  BW_HOST_DEVICE uint32_t bits(int64_t batch, int64_t row, int64_t col) const {
    const Matrix matrix = tokens.ids.matrix(batch);
    const int64_t own = tokens.at(matrix, row);
    const auto count = static_cast<int>(lesser<int64_t>(kMaskBits, tokens.ids.cols - col));
    uint32_t bits = 0;
    for (int i = 0; i < count; ++i) bits |= static_cast<uint32_t>(tokens.at(matrix, col + i) == own) << i;
    return bits;
  }

  BW_HOST_DEVICE WordStates classify(const WordPlace& place, int cells) const {
    const BlockIds* all = blocks + place.batch * blocks_per_matrix;
    const BlockIds queries = all[place.block_row];
    WordStates states;
    if (!queries.range.overlaps(words[place.batch * words_per_matrix + place.word])) return states;
    for (int i = 0; i < cells; ++i) {
      const BlockIds& keys = all[place.first_cell() + i];
      if (!queries.meets(keys)) continue;
      states.kept |= 1U << i;
      if (queries.count > 1 || keys.count > 1) states.partial |= 1U << i;
    }
    return states;
  }
};

/// One item per block of tokens. `sorted` has room for every id.
struct SortBlockIds {
  DocumentRule rule;
  int64_t* sorted;

  /// Shell sort, which one thread can run in place.
  BW_HOST_DEVICE static void sort(int64_t* ids, int count) {
    int gap = 1;
    while (gap < count / 3) gap = 3 * gap + 1;
    for (; gap > 0; gap /= 3) {
      for (int i = gap; i < count; ++i) {
        const int64_t id = ids[i];
        int hole = i;
        for (; hole >= gap && ids[hole - gap] > id; hole -= gap) ids[hole] = ids[hole - gap];
        ids[hole] = id;
      }
    }
  }

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t length = rule.tokens.ids.cols;
    const int64_t batch = item / rule.blocks_per_matrix;
    const int64_t first = (item - batch * rule.blocks_per_matrix) << rule.block_shift;
    const int64_t end = lesser(first + (int64_t{1} << rule.block_shift), length);
    const Matrix matrix = rule.tokens.ids.matrix(batch);
    int64_t* ids = sorted + batch * length + first;
    int count = 0;
    for (int64_t token = first; token < end; ++token) {
      const int64_t id = rule.tokens.at(matrix, token);
      if (count == 0 || id != ids[count - 1]) ids[count++] = id;
    }
    sort(ids, count);
    rule.blocks[item] = {{ids[0], ids[count - 1]}, ids, count};
  }
};

/// One item per 32 blocks of tokens.
struct JoinIdRanges {
  DocumentRule rule;

  BW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t batch = item / rule.words_per_matrix;
    const int64_t first = (item - batch * rule.words_per_matrix) * kWordBits;
    const BlockIds* blocks = rule.blocks + batch * rule.blocks_per_matrix;
    IdRange range = blocks[first].range;
    for (int64_t i = first + 1; i < lesser(first + kWordBits, rule.blocks_per_matrix); ++i)
      range = {lesser(range.lowest, blocks[i].range.lowest), greater(range.highest, blocks[i].range.highest)};
    rule.words[item] = range;
  }
};

}  // namespace brickwork
