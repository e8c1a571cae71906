// Matmuls with large matrices, which are read once, where they lie, ahead of the arithmetic.
#include <omp.h>

namespace {

constexpr int kRows = kLanes == 8 ? 4 : 8, kColumns = 3;  // as many sums as the registers hold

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
  float* x;
  const Index* output_rows;
  Index rows;
  bool is_wide;  // whether they are interleaved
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
  if (row + 4 <= p.rows) tile<T, 4, C>(p, depth, row, column), row += 4;
  if (row + 2 <= p.rows) tile<T, 2, C>(p, depth, row, column), row += 2;
  if (row < p.rows) tile<T, 1, C>(p, depth, row, column);
}

// With more rows, a vector holds one value of each of kLanes rows, and is multiplied by a single
// weight. No sum then crosses lanes, and each load serves more multiplications.
constexpr int kManyRows = 12;
constexpr int kWideColumns = kLanes == 8 ? 6 : 8, kWideVectors = kLanes == 8 ? 2 : 3;

// Rows as floats, in the order [rows / kLanes, depth, kLanes]. The last one fills the spare lanes.
// The threads of the caller's team share the work.
template <typename T> void interleave(const T* x, const Matmul<T>& p, Index depth) {
  constexpr Index kPart = 32;
#pragma omp for collapse(2)
  for (Index first = 0; first < p.rows; first += kLanes)
    for (Index start = 0; start < depth; start += kPart)
      for (int lane = 0; lane < kLanes; lane++) {
        const T* row = x + p.output_rows[std::min(first + lane, p.rows - 1)] * depth;
        float* to = p.x + first * depth + lane;
        const Index end = std::min(start + kPart, depth);
#pragma GCC unroll 8
        for (Index k = start; k < end; k++) to[k * kLanes] = widen(row[k]);
      }
}

// Returns how far it has fetched `ahead`, at `step` bytes for every two values of a row.
template <typename T, int V>
const char* wide_tile(const Matmul<T>& p, const float* weights, Index depth, Index row, Index column,
                      const char* ahead, Index step) {
  constexpr int C = kWideColumns;
  const float *x[V], *w[C];
#pragma GCC unroll 8
  for (int at = 0; at < C; at++) w[at] = weights + at * depth, x[at % V] = p.x + (row + at % V * kLanes) * depth;
  Floats sums[C][V] = {};
  auto add = [&](int count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int k = 0; k < count; k++) {
      if (k % 2) prefetch(ahead), ahead += step;
#pragma GCC unroll 32
      for (int at = 0; at < C * V; at++) sums[at / V][at % V] += load(x[at % V] + k * kLanes) * w[at / V][k];
    }
    advance(x, count * kLanes), advance(w, count);
  };
  for (Index rounds = depth / 4; rounds; rounds--) add(4);
  for (Index rest = depth % 4; rest; rest--) add(1);
  float results[C][V * kLanes];
#pragma GCC unroll 32
  for (int at = 0; at < C * V; at++)
    *(Floats*)&results[at / V][at % V * kLanes] =
        sums[at / V][at % V] + (p.bias ? widen(p.bias[column + at / V]) : 0);
  for (Index r = 0; r < std::min<Index>(V * kLanes, p.rows - row); r++) {
    T* output = p.output + p.output_rows[row + r] * p.columns + column;
#pragma GCC unroll 8
    for (int c = 0; c < C; c++) store(results[c][r], output + c);
  }
  return ahead;
}

template <typename T> void all_wide_rows(const Matmul<T>& p, Index depth, Index column, float* buffer) {
  const float* weights = as_floats(p.weights + column * depth, kWideColumns * depth, buffer);
  Index left = (p.rows + kLanes - 1) / kLanes, tiles = (left + kWideVectors - 1) / kWideVectors;
  // The next columns' weights are fetched evenly over all of these tiles.
  const char* ahead = (const char*)(p.weights + (column + kWideColumns) * depth);
  const Index step = (2 * kWideColumns * sizeof(T) + tiles - 1) / tiles;
  for (Index row = 0; tiles; tiles--) {
    const Index vectors = left / tiles;
    auto run = vectors == 1 ? wide_tile<T, 1> : vectors == 2 ? wide_tile<T, 2> : wide_tile<T, kWideVectors>;
    ahead = run(p, weights, depth, row, column, ahead, step);
    row += vectors * kLanes, left -= vectors;
  }
}

template <typename T> void multiply(const T* x, const std::vector<Matmul<T>>& matmuls, Index depth, int threads) {
  Index size = 0;
  for (const auto& p : matmuls) size += p.columns * depth;
#pragma omp parallel num_threads(threads) if (size > 16384)
  {
    Buffer buffer(sizeof(T) == 4 ? 0 : kWideColumns * depth);
    const float* interleaved = nullptr;
    for (const auto& p : matmuls) {
      if (p.is_wide && p.x != interleaved) interleave(x, p, depth), interleaved = p.x;
      Index width = p.is_wide ? kWideColumns : kColumns, team = omp_get_num_threads();
      Index tiles = p.columns / width, thread = omp_get_thread_num();
      Index column = tiles * thread / team * width, end = tiles * (thread + 1) / team * width;
      for (; column < end; column += width)
        p.is_wide ? all_wide_rows(p, depth, column, buffer.data) : all_rows<T, kColumns>(p, depth, column);
      if (thread < team - 1 || column == p.columns) continue;
      // The last thread takes the columns that are left over. A wide tile does some of its own again.
      if (p.is_wide) all_wide_rows(p, depth, p.columns - width, buffer.data);
      for (; !p.is_wide && column < p.columns; column++) all_rows<T, 1>(p, depth, column);
    }
  }
}

struct Matrix { void *weights, *bias, *output; Index columns; };

template <typename T>
const char* run(const T* x, Index rows, Index depth, const Matrix* matrices, Index count,
                const Index* chosen, int threads) {
  std::vector<Index> order(rows);
  for (Index row = 0; row < rows; row++) order[row] = row;
  if (chosen) std::sort(order.begin(), order.end(), [=](Index a, Index b) { return chosen[a] < chosen[b]; });
  Index narrowest = matrices[0].columns;
  for (Index index = 1; !chosen && index < count; index++) narrowest = std::min(narrowest, matrices[index].columns);

  Buffer arranged((rows + rows / kManyRows * kLanes) * depth);
  float* free = arranged.data;
  std::vector<Matmul<T>> matmuls;
  for (Index first = 0, end = 0; first < rows; first = end) {
    Index expert = chosen ? chosen[order[first]] : 0;
    if (expert < 0 || expert >= count) return "an expert's index is out of range";
    while (end < rows && (!chosen || chosen[order[end]] == expert)) end++;
    Index taken = end - first;
    bool is_wide = taken >= kManyRows && narrowest >= kWideColumns;
    for (Index row = 0; !is_wide && row < taken; row++)
      arrange(x + order[first + row] * depth, depth, free + row * depth);
    for (const Matrix* m = matrices; m < matrices + (chosen ? 1 : count); m++)
      matmuls.push_back({(const T*)m->weights + expert * m->columns * depth, (const T*)m->bias,
                         (T*)m->output, m->columns, free, &order[first], taken, is_wide});
    free += (is_wide ? (taken + kLanes - 1) / kLanes * kLanes : taken) * depth;
  }
  multiply(x, matmuls, depth, threads);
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

// The rows go through a stack's matrices in turn.
extern "C" const char* head_linear(const Index* given) {
  struct Call { Index item_size, threads; void* x; Index rows, depth, heads; Matrix stack; };
  auto [item_size, threads, x, rows, depth, heads, stack] = *(const Call*)given;
  std::vector<Index> chosen(rows);
  for (Index row = 0; row < rows; row++) chosen[row] = row % heads;
  return item_size == 4 ? run((float*)x, rows, depth, &stack, heads, chosen.data(), threads)
                        : run((bfloat16*)x, rows, depth, &stack, heads, chosen.data(), threads);
}
