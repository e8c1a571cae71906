// Matmuls of a few rows with large matrices. Reading the weights is the cost, so each is read once.
#include <omp.h>

#include <algorithm>

namespace {

constexpr int kRows = 4, kColumns = kLanes == 8 ? 3 : 4;  // as many sums as the registers hold

// One vector of weights holds kParts vectors of floats. For bfloat16: the even ones, then the odd.
template <typename T> constexpr int kParts = 4 / sizeof(T);
inline Floats part(const float* weights, int) { return *(const Floats*)weights; }
inline Floats part(const bfloat16* weights, int odd) {
  Words pairs = *(const Words*)weights;
  return (Floats)(odd ? pairs & 0xffff0000u : pairs << 16);
}

// An input row as floats, in the order of `part`.
template <typename T> void arrange(const T* row, Index depth, float* to) {
  constexpr int kStep = kLanes * kParts<T>;
  Index k = 0;
  for (; k + kStep <= depth; k += kStep)
    for (int odd = 0; odd < kParts<T>; odd++) *(Floats*)(to + k + odd * kLanes) = part(row + k, odd);
  for (; k < depth; k++) to[k] = widen(row[k]);
}

// weights[columns, depth] times `rows` arranged rows of x, into output[output_rows[...], columns].
template <typename T> struct Matmul {
  const T *weights, *bias;
  T* output;
  Index columns;
  const float* x;
  const Index* output_rows;
  Index rows;
};

template <typename T, int R, int C>
void tile(const Matmul<T>& p, Index depth, Index row, Index column) {
  constexpr int kStep = kLanes * kParts<T>;
  const T* weights = p.weights + column * depth;
  const float* x = p.x + row * depth;
  Floats sums[R][C] = {};
  Index k = 0;
  for (; k + kStep <= depth; k += kStep) {
    // The next tile's weights, in the order of memory: the processor cannot guess short rows.
    const char* ahead = (const char*)(weights + C * (depth + k));
#pragma GCC unroll 8
    for (int line = 0; line < C * kLanes * 4; line += 64) prefetch(ahead + line);
#pragma GCC unroll 2
    for (int odd = 0; odd < kParts<T>; odd++) {
      Floats loaded[C];
#pragma GCC unroll 8
      for (int c = 0; c < C; c++) loaded[c] = part(weights + c * depth + k, odd);
#pragma GCC unroll 8
      for (int r = 0; r < R; r++) {
        Floats values = *(const Floats*)(x + r * depth + k + odd * kLanes);
#pragma GCC unroll 8
        for (int c = 0; c < C; c++) sums[r][c] += values * loaded[c];
      }
    }
  }
  float results[R][C];
#pragma GCC unroll 32
  for (int at = 0; at < R * C; at++) results[at / C][at % C] = total(sums[at / C][at % C]);
  for (int r = 0; r < R; r++)
    for (int c = 0; c < C; c++) {
      float sum = results[r][c];
      for (Index tail = k; tail < depth; tail++)
        sum += x[r * depth + tail] * widen(weights[c * depth + tail]);
      if (p.bias) sum += widen(p.bias[column + c]);
      store(sum, p.output + p.output_rows[row + r] * p.columns + column + c);
    }
}

template <typename T, int C> void all_rows(const Matmul<T>& p, Index depth, Index column) {
  Index row = 0;
  for (; row + kRows <= p.rows; row += kRows) tile<T, kRows, C>(p, depth, row, column);
  if (row + 2 <= p.rows) tile<T, 2, C>(p, depth, row, column), row += 2;
  if (row < p.rows) tile<T, 1, C>(p, depth, row, column);
}

template <typename T> void multiply(const std::vector<Matmul<T>>& matmuls, Index depth, int threads) {
  Index size = 0;
  for (const auto& p : matmuls) size += p.columns * depth;
#pragma omp parallel num_threads(threads) if (size > 16384)
  for (const auto& p : matmuls) {
    Index tiles = (p.columns + kColumns - 1) / kColumns, team = omp_get_num_threads();
    Index column = tiles * omp_get_thread_num() / team * kColumns;
    Index end = std::min(tiles * (omp_get_thread_num() + 1) / team * kColumns, p.columns);
    for (; column + kColumns <= end; column += kColumns) all_rows<T, kColumns>(p, depth, column);
    for (; column < end; column++) all_rows<T, 1>(p, depth, column);
  }
}

struct Matrix { void *weights, *bias, *output; Index columns; };

template <typename T>
const char* run(const T* x, Index rows, Index depth, const Matrix* matrices, Index count,
                const Index* chosen, int threads) {
  std::vector<Index> order(rows);
  for (Index row = 0; row < rows; row++) order[row] = row;
  if (chosen) std::sort(order.begin(), order.end(), [=](Index a, Index b) { return chosen[a] < chosen[b]; });
  std::unique_ptr<float[]> memory(new float[rows * depth + 16]);
  float* arranged = (float*)(((uintptr_t)memory.get() + 63) / 64 * 64);
  for (Index row = 0; row < rows; row++) arrange(x + order[row] * depth, depth, arranged + row * depth);

  std::vector<Matmul<T>> matmuls;
  auto add = [&](const Matrix& m, Index expert, Index first, Index end) {
    matmuls.push_back({(const T*)m.weights + expert * m.columns * depth, (const T*)m.bias,
                        (T*)m.output, m.columns, arranged + first * depth, &order[first], end - first});
  };
  if (!chosen)
    for (Index index = 0; index < count; index++) add(matrices[index], 0, 0, rows);
  for (Index first = 0, end = 0; chosen && first < rows; first = end) {
    Index expert = chosen[order[first]];
    if (expert < 0 || expert >= count) return "an expert's index is out of range";
    while (end < rows && chosen[order[end]] == expert) end++;
    add(matrices[0], expert, first, end);
  }
  multiply(matmuls, depth, threads);
  return nullptr;
}

}  // namespace

// Without `chosen`, each row goes through each of `count` matrices. With it, there is one stack of
// `count` matrices, and each row goes through the one that it has chosen.
extern "C" const char* linear(const Index* given) {
  struct Call { Index item_size, threads; void* x; Index rows, depth, count, *chosen; };
  auto [item_size, threads, x, rows, depth, count, chosen] = *(const Call*)given;
  auto matrices = (const Matrix*)((const Call*)given + 1);
  return item_size == 4 ? run((float*)x, rows, depth, matrices, count, chosen, threads)
                        : run((bfloat16*)x, rows, depth, matrices, count, chosen, threads);
}
