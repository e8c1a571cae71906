// Shared by the CPU kernels. They use no torch header and no intrinsic: they build in a second,
// and for any processor that the compiler has vectors for.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

using Index = int64_t;
using bfloat16 = uint16_t;

template <typename To, typename From> static inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline float widen(float value) { return value; }
static inline float widen(bfloat16 value) { return bits_as<float>(uint32_t(value) << 16); }

static inline void store(float value, float* to) { *to = value; }
static inline void store(float value, bfloat16* to) {
  uint32_t bits = bits_as<uint32_t>(value);
  *to = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties go to even
}

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Floats __attribute__((vector_size(kLanes * 4), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4), aligned(1), may_alias));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2), aligned(1), may_alias));

static inline Floats load(const float* from) { return *(const Floats*)from; }
static inline Floats load(const bfloat16* from) {
  return (Floats)(__builtin_convertvector(*(const Halves*)from, Words) << 16);
}

static inline const float* as_floats(const float* values, Index, float*) { return values; }
static inline const float* as_floats(const bfloat16* values, Index count, float* buffer) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) *(Floats*)(buffer + at) = load(values + at);
  for (; at < count; at++) buffer[at] = widen(values[at]);
  return buffer;
}

struct Buffer {  // of floats that start on a cache line
  explicit Buffer(Index count) : memory(new float[count + 16]) {}
  std::unique_ptr<float[]> memory;
  float* data = (float*)(((uintptr_t)memory.get() + 63) / 64 * 64);
};

template <int kWidth> static inline float total(const float* lanes) {
  if constexpr (kWidth == 2) {
    return lanes[0] + lanes[1];
  } else {
    typedef float Half __attribute__((vector_size(kWidth * 2), aligned(1), may_alias));
    Half sum = *(const Half*)lanes + *(const Half*)(lanes + kWidth / 2);
    return total<kWidth / 2>((const float*)&sum);
  }
}
static inline float total(Floats lanes) { return total<kLanes>((const float*)&lanes); }

// Keeps each pointer in a register of its own. A shared index would cost x86 one more operation
// at each multiplication.
template <int N> static inline void advance(const float* (&pointers)[N], Index count) {
#pragma GCC unroll 8
  for (int at = 0; at < N; at++) {
    pointers[at] += count;
    asm("" : "+r"(pointers[at]));
  }
}

// Into the second-level cache, which can wait for more lines at once than the first.
static inline void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }
