// Matmuls with large matrices, which are read where they lie, ahead of the arithmetic. Weights may
// be narrower than the input. Widening them is exact, and all sums are in float32.
#include <omp.h>

namespace {

enum Dtype : Index { kFloat32, kBfloat16, kFloat16 };

// Two bfloat16 values, for processors that multiply both at once. They move as one float does.
struct Pair { float bits; };
#if defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif
template <typename W> constexpr bool kIsPair = std::is_same_v<W, Pair>;

template <bool kPairs> inline void add_product(Floats& sums, Floats x, Floats weights) {
  if constexpr (kPairs) asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
  else sums += x * weights;
}

// Some rows of x times weights[columns, depth], into output[places[...], columns].
struct Matmul {
  const void *weights, *bias;
  void* output;
  Index columns;
  float* x;
  const Index* places;
  Index rows;
  bool is_wide, is_bfloat16;  // the second is about the bias and the output

  float bias_at(Index column) const {
    return !bias ? 0 : is_bfloat16 ? widen(((const bfloat16*)bias)[column]) : ((const float*)bias)[column];
  }
};

// With few rows, a vector runs along a row, and its lanes are added at the end.
constexpr int kRows = kLanes == 8 ? 4 : 8, kColumns = 3;  // as many sums as the registers hold

// A vector of bfloat16 is quickest to widen as two parts: the even values, and the odd ones.
template <typename W> constexpr int kParts = std::is_same_v<W, bfloat16> ? 2 : 1;
template <typename W> constexpr int kStep = kLanes * kParts<W>;
inline Floats part(const float* weights, int) { return load(weights); }
inline Floats part(const Pair* weights, int) { return load((const float*)weights); }
inline Floats part(const float16* weights, int) { return load(weights); }
inline Floats part(const bfloat16* weights, int odd) {
  Words pairs = *(const Words*)weights;
  return (Floats)(odd ? pairs & 0xffff0000u : pairs << 16);
}

// An input row as floats, in the order of `part`, with zeros up to a whole step.
template <typename W, typename X> void arrange(const X* row, Index depth, float* to) {
  for (Index k = 0; k < depth; k += kStep<W>) {
    const Floats first = load(row + k, depth - k);
    if constexpr (kParts<W> == 1) {
      store(first, to + k);
    } else {
      const Floats second = load(row + k + kLanes, depth - k - kLanes);
      store(unzip<0>(first, second), to + k), store(unzip<1>(first, second), to + k + kLanes);
    }
  }
}

// `weights` has kColumns rows of whole steps. The next tile's are fetched from `ahead`, by `pace` bytes a step.
template <typename W, int R>
void tile(const Matmul& p, const W* weights, Index depth, Index row, Index column, const char* ahead, Index pace) {
  constexpr int C = kColumns;
  const float* x = p.x + row * depth;
  Floats sums[R * C] = {};
  for (Index k = 0; k < depth; k += kStep<W>, ahead += pace) {
    // The processor cannot guess short rows.
#pragma GCC unroll 8
    for (int line = 0; line < C * kStep<W> * int(sizeof(W)); line += 64) prefetch(ahead + line);
#pragma GCC unroll 2
    for (int odd = 0; odd < kParts<W>; odd++) {
      Floats loaded[C];
#pragma GCC unroll 8
      for (int c = 0; c < C; c++) loaded[c] = part(weights + c * depth + k, odd);
#pragma GCC unroll 8
      for (int r = 0; r < R; r++) {
        const Floats values = in_register(load(x + r * depth + k + odd * kLanes));
#pragma GCC unroll 8
        for (int c = 0; c < C; c++) add_product<kIsPair<W>>(sums[r * C + c], values, loaded[c]);
      }
    }
  }
  add_lanes<R * C>(sums);
  float results[R * C + kLanes];
#pragma GCC unroll 8
  for (int at = 0; at < R * C; at += kLanes) store(sums[at / kLanes], results + at);
  if (!p.bias && !p.is_bfloat16 && column + C <= p.columns) {
    float* const output = (float*)p.output + column;
    const Index columns = p.columns, *places = p.places + row;
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) std::memcpy(output + places[r] * columns, results + r * C, C * sizeof(float));
    return;
  }
  for (Index c = 0; c < std::min<Index>(C, p.columns - column); c++) {
    const float bias = p.bias_at(column + c);
    for (int r = 0; r < R; r++) {
      const Index place = p.places[row + r] * p.columns + column + c;
      const float sum = results[r * C + c] + bias;
      p.is_bfloat16 ? store(sum, (bfloat16*)p.output + place) : store(sum, (float*)p.output + place);
    }
  }
}

constexpr Index kAheadBytes = 4096;

template <typename W> void all_rows(const Matmul p, Index depth, Index column, Index end, float* buffer) {
  const Index padded = rounded_up(depth, kStep<W>);
  const Index tiles = p.rows / kRows + __builtin_popcount(p.rows % kRows);
  const Index pace = (kColumns * kStep<W> * sizeof(W) + tiles - 1) / tiles;
  for (; column < end; column += kColumns) {
    const W* weights = (const W*)p.weights + column * depth;
    const char* ahead = (const char*)weights + std::max<Index>(kColumns * depth * sizeof(W), kAheadBytes);
    if (padded != depth || column + kColumns > p.columns) {
      std::memset(buffer, 0, kColumns * padded * sizeof(W));
      for (Index c = 0; c < std::min<Index>(kColumns, p.columns - column); c++)
        std::memcpy((W*)buffer + c * padded, weights + c * depth, depth * sizeof(W));
      weights = (const W*)buffer;
    }
    for (Index row = 0; row < p.rows; ahead += pace * (padded / kStep<W>)) {
      const Index left = p.rows - row, rows = left >= kRows ? kRows : left >= 4 ? 4 : left >= 2 ? 2 : 1;
      auto run = rows == 1 ? tile<W, 1> : rows == 2 ? tile<W, 2> : rows == 4 ? tile<W, 4> : tile<W, kRows>;
      run(p, weights, padded, row, column, ahead, pace);
      row += rows;
    }
  }
}

// With more rows, a vector holds one value of each of kLanes rows, and is multiplied by a single
// weight. No sum then crosses lanes, and each load serves more multiplications.
constexpr int kManyRows = kLanes == 16 ? 12 : 8;
constexpr int kWideColumns = kLanes == 8 ? 6 : 8, kWideVectors = kLanes == 8 ? 2 : 3;
// So many values of x stay in the second-level cache while all columns pass by.
constexpr Index kCachedValues = kLanes == 16 ? 144 * 1024 : 72 * 1024, kDeepest = 2048;

// The part of each row that is multiplied at a time.
struct Slice { Index start, length, depth; };

// Rows as floats, in the order [rows / kLanes, length, kLanes]. The last one fills the spare lanes.
// The threads of the caller's team share the work.
template <typename X> void interleave(const X* x, const Matmul& p, Slice slice) {
#pragma omp for collapse(2)
  for (Index first = 0; first < p.rows; first += kLanes)
    for (Index k = 0; k < slice.length; k += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; lane++) {
        const X* row = x + p.places[std::min(first + lane, p.rows - 1)] * slice.depth;
        square[lane] = load(row + slice.start + k, slice.length - k);
      }
      transpose<kLanes>(square);
      float* to = p.x + first * rounded_up(slice.length, kLanes) + k * kLanes;
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; lane++) store(square[lane], to + lane * kLanes);
    }
}

// Writes one vector of rows for each of kWideColumns columns. A later slice adds to what is there.
template <typename T> void write(const Matmul& p, const Floats* sums, Index row, Index column, bool adds) {
  constexpr int C = kWideColumns;
  const Index count = std::min<Index>(C, p.columns - column);
  Floats square[8] = {};
#pragma GCC unroll 8
  for (int c = 0; c < C; c++) square[c] = sums[c] + (p.bias && !adds && c < count ? p.bias_at(column + c) : 0);
  transpose<8>(square);
  T results[8 * kLanes];
#pragma GCC unroll 8
  for (int at = 0; at < 8; at++) store(square[at], results + at * kLanes);
  const Index columns = p.columns, rows = std::min<Index>(kLanes, p.rows - row), *places = p.places + row;
  T* const output = (T*)p.output + column;
  for (Index r = 0; r < rows; r++) {
    T* to = output + places[r] * columns;
    if (count == C && !adds) std::memcpy(to, results + r * 8, C * sizeof(T));
    else for (Index c = 0; c < count; c++) to[c] = results[r * 8 + c] + (adds ? to[c] : 0);
  }
}

// Fetches the next columns' weights bit by bit, and skips what belongs to other slices.
struct Fetcher {
  const char *at, *end;
  Index pace, gap, stride;
  void step() {
    prefetch(at), at += pace;
    if (at >= end) at += gap, end += stride;
  }
};

template <bool kPairs, int V>
void wide_tile(const Matmul& p, const float* weights, Index stride, Slice slice, Index row, Index column,
               Fetcher& shared) {
  constexpr int C = kWideColumns;
  const float *x[V], *w[C];
#pragma GCC unroll 8
  for (int c = 0; c < C; c++) w[c] = weights + std::min<Index>(c, p.columns - column - 1) * stride;
#pragma GCC unroll 4
  for (int v = 0; v < V; v++) x[v] = p.x + (row + v * kLanes) * rounded_up(slice.length, kLanes);
  Floats sums[V * C] = {};
  Fetcher fetcher = shared;
  auto add = [&](int count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int k = 0; k < count; k++) {
      if (k % 2) fetcher.step();
      Floats values[V];
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) values[v] = in_register(load(x[v] + k * kLanes));
#pragma GCC unroll 8
      for (int c = 0; c < C; c++) {
        const Floats weight = w[c][k] - Floats{};
#pragma GCC unroll 4
        for (int v = 0; v < V; v++) add_product<kPairs>(sums[v * C + c], values[v], weight);
      }
    }
    advance(x, count * kLanes), advance(w, count);
  };
  for (Index rounds = slice.length / 4; rounds; rounds--) add(4);
  for (Index rest = slice.length % 4; rest; rest--) add(1);
  shared = fetcher;
  Floats results[V * C];
#pragma GCC unroll 32
  for (int at = 0; at < V * C; at++) results[at] = sums[at];
  for (int v = 0; v < V; v++)
    (p.is_bfloat16 ? write<bfloat16> : write<float>)(p, results + v * C, row + v * kLanes, column, slice.start);
}

template <typename W> void all_wide_rows(const Matmul& p, Slice slice, Index column, float* buffer) {
  const W* stored = (const W*)p.weights + column * slice.depth + slice.start;
  const float* weights = (const float*)stored;
  Index stride = slice.depth;
  if constexpr (sizeof(W) == 2) {
    weights = buffer, stride = rounded_up(slice.length, kLanes) + kLanes;
    for (Index c = 0; c < std::min<Index>(kWideColumns, p.columns - column); c++)
      as_floats(stored + c * slice.depth, slice.length, buffer + c * stride);
  }
  Index left = (p.rows + kLanes - 1) / kLanes, tiles = (left + kWideVectors - 1) / kWideVectors;
  const W* next = stored + kWideColumns * slice.depth;
  Fetcher fetcher{(const char*)next, (const char*)(next + slice.length),
                  Index(2 * kWideColumns * sizeof(W) + tiles - 1) / tiles,
                  Index((slice.depth - slice.length) * sizeof(W)), Index(slice.depth * sizeof(W))};
  constexpr bool kPairs = kIsPair<W>;
  for (Index row = 0; tiles; tiles--) {
    const Index vectors = left / tiles;
    auto run = vectors == 1 ? wide_tile<kPairs, 1> : vectors == 2 ? wide_tile<kPairs, 2> : wide_tile<kPairs, kWideVectors>;
    run(p, weights, stride, slice, row, column, fetcher);
    row += vectors * kLanes, left -= vectors;
  }
}

// The calling thread's share of a matmul's columns. It starts on a whole tile.
std::pair<Index, Index> share(Index columns, Index width) {
  const Index team = omp_get_num_threads(), thread = omp_get_thread_num(), tiles = (columns + width - 1) / width;
  return {tiles * thread / team * width, tiles * (thread + 1) / team * width};
}

// Each `count` matmuls in a row have the same rows of x.
template <typename W, typename X>
void multiply(const X* x, const std::vector<Matmul>& matmuls, Index count, Index depth, Index length) {
  Buffer buffer(std::max(kColumns * (depth + kStep<W>), kWideColumns * (length + kLanes)));
  for (const Matmul* first = matmuls.data(); first < matmuls.data() + matmuls.size(); first += count) {
    for (const Matmul* p = first; !first->is_wide && p < first + count; p++) {
      const auto [column, end] = share(p->columns, kColumns);
      all_rows<W>(*p, depth, column, end, buffer.data);
    }
    for (Index start = 0; first->is_wide && start < depth; start += length) {
      const Slice slice{start, std::min(length, depth - start), depth};
      interleave(x, *first, slice);
      for (const Matmul* p = first; p < first + count; p++)
        for (auto [column, end] = share(p->columns, kWideColumns); column < end; column += kWideColumns)
          all_wide_rows<W>(*p, slice, column, buffer.data);
#pragma omp barrier  // the next rows take the place of these
    }
  }
}

struct Matrix { void *weights, *bias, *output; Index columns; };
struct Call { Dtype dtype, weights_dtype; Index threads; void* x; Index rows, depth, count; const Index* chosen; };

template <typename W, typename X> const char* run(const Call call, const Matrix* matrices) {
  const Index rows = call.rows, depth = call.depth / (1 + kIsPair<W>), *chosen = call.chosen;
  const Index count = chosen ? 1 : call.count, padded = rounded_up(depth, kStep<W>);
  const bool is_bfloat16 = call.dtype == kBfloat16;
  const X* x = (const X*)call.x;
  std::vector<Index> order(rows);
  for (Index row = 0; row < rows; row++) order[row] = row;
  if (chosen) std::sort(order.begin(), order.end(), [=](Index a, Index b) { return chosen[a] < chosen[b]; });

  // An output in bfloat16 cannot hold the sums of earlier slices.
  const Index slices = is_bfloat16 ? 1 : (depth + kDeepest - 1) / kDeepest;
  const Index length = rounded_up((depth + slices - 1) / slices, kLanes), tile_rows = kWideVectors * kLanes;
  const Index most_rows = std::max<Index>(kCachedValues / length / tile_rows, 1) * tile_rows;
  Buffer interleaved(rows < kManyRows ? 0 : std::min(most_rows, rounded_up(rows, kLanes)) * length);
  Buffer arranged((chosen ? rows : std::min<Index>(rows, kManyRows)) * padded);
  float* free = arranged.data;
  std::vector<Matmul> matmuls;
  Index size = 0;
  for (Index first = 0, end = 0; first < rows; first = end) {
    const Index expert = chosen ? chosen[order[first]] : 0;
    if (expert < 0 || expert >= call.count) return "an expert's index is out of range";
    while (end < std::min(rows, first + most_rows) && (!chosen || chosen[order[end]] == expert)) end++;
    const bool is_wide = end - first >= kManyRows;
    for (const Matrix* m = matrices; m < matrices + count; size += m++->columns * depth)
      matmuls.push_back({(const W*)m->weights + expert * m->columns * depth, m->bias, m->output, m->columns,
                         is_wide ? interleaved.data : free, &order[first], end - first, is_wide, is_bfloat16});
    for (Index row = first; !is_wide && row < end; row++, free += padded) arrange<W>(x + order[row] * depth, depth, free);
  }
#pragma omp parallel num_threads(call.threads) if (size > 16384)
  multiply<W>(x, matmuls, count, depth, length);
  return nullptr;
}

const char* run_for_dtypes(const Call call, const Matrix* matrices) {
  if (call.dtype == kFloat32)
    return (call.weights_dtype == kFloat32    ? run<float, float>
            : call.weights_dtype == kBfloat16 ? run<bfloat16, float>
                                              : run<float16, float>)(call, matrices);
  using Paired = std::conditional_t<kHasPairs, Pair, float>;
  return (kHasPairs && call.depth % 2 == 0 ? run<Paired, float> : run<bfloat16, bfloat16>)(call, matrices);
}

}  // namespace

// Without `chosen`, each row goes through each of `count` matrices. With it, there is one stack of
// `count` matrices, and each row goes through the one that it has chosen.
extern "C" const char* linear(const Index* given) {
  return run_for_dtypes(*(const Call*)given, (const Matrix*)((const Call*)given + 1));
}

// The rows go through a stack's matrices in turn.
extern "C" const char* head_linear(const Index* given) {
  Call call = *(const Call*)given;
  std::vector<Index> chosen(call.rows);
  for (Index row = 0; row < call.rows; row++) chosen[row] = row % call.count;
  call.chosen = chosen.data();
  return run_for_dtypes(call, (const Matrix*)((const Call*)given + 1));
}
