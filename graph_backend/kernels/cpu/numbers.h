// Shared by the CPU kernels. They use no torch header and no intrinsic: they build quickly,
// and for any processor that the compiler has vectors for.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

using Index = int64_t;
using bfloat16 = uint16_t;
struct float16 { uint16_t bits; };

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

static inline Words extended(const void* halves) {
#if defined(__AVX2__)  // GCC would take several instructions
  Words words;
  asm("vpmovzxwd %1, %0" : "=v"(words) : "m"(*(const Halves*)halves));
  return words;
#else
  return __builtin_convertvector(*(const Halves*)halves, Words);
#endif
}

static inline Floats load(const float* from) { return *(const Floats*)from; }
static inline Floats load(const bfloat16* from) { return (Floats)(extended(from) << 16); }
static inline Floats load(const float16* from) {
  Floats values;
#if defined(__F16C__)
  asm("vcvtph2ps %1, %0" : "=v"(values) : "m"(*(const Halves*)from));
#elif defined(__aarch64__)
  asm("fcvtl %0.4s, %1.4h" : "=w"(values) : "w"(*(const Halves*)from));
#else
  const Words bits = extended(from), size = (bits & 0x7fff) << 13, exponent = bits & 0x7c00;
  const Words subnormal = (Words)((Floats)(size + (113u << 23)) - 0x1p-14f);
  const Words others = exponent == 0x7c00 ? size | 0x7f800000 : size + (112u << 23);
  values = (Floats)((exponent == 0 ? subnormal : others) | (bits & 0x8000) << 16);
#endif
  return values;
}

// Lanes from `count` on are zero, and their memory is not read.
template <typename T> static inline Floats load(const T* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

static inline void store(Floats values, float* to) { *(Floats*)to = values; }
static inline void store(Floats values, bfloat16* to) {
  const Words bits = (Words)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  *(Halves*)to = __builtin_convertvector(values != values ? Words{} + 0x7fc0 : rounded, Halves);
}

static inline const float* as_floats(const float* values, Index, float*) { return values; }
template <typename T> static inline const float* as_floats(const T* values, Index count, float* buffer) {
  Index at = 0;
#pragma GCC unroll 4
  for (; at + kLanes <= count; at += kLanes) store(load(values + at), buffer + at);
  if (at < count) {
    const Floats rest = load(values + at, count - at);
    std::memcpy(buffer + at, &rest, (count - at) * sizeof(float));
  }
  return buffer;
}

// Of the lanes of `a` and then `b`, the result's lane n takes number `kPick(n)`.
template <int (*kPick)(int), int... kLane>
static inline Floats shuffled(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
  return __builtin_shuffle(a, b, Words{uint32_t(kPick(kLane))...});
#endif
}
template <int kOdd> constexpr int every_second(int lane) { return 2 * lane + kOdd; }
template <int kHalf> constexpr int in_turns(int lane) { return lane / 2 + lane % 2 * kLanes + kHalf * kLanes / 2; }
template <int kOdd> static inline Floats unzip(Floats a, Floats b) {
  return shuffled<every_second<kOdd>>(a, b, std::make_integer_sequence<int, kLanes>());
}
template <int kHalf> static inline Floats zip(Floats a, Floats b) {
  return shuffled<in_turns<kHalf>>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Turns [N, kLanes] into [kLanes, N]. N is a power of two.
template <int N> __attribute__((always_inline)) static inline void transpose(Floats* vectors) {
#pragma GCC unroll 4
  for (int done = 1; done < N; done *= 2) {
    Floats zipped[N];
#pragma GCC unroll 8
    for (int at = 0; at < N / 2; at++) {
      zipped[2 * at] = zip<0>(vectors[at], vectors[at + N / 2]);
      zipped[2 * at + 1] = zip<1>(vectors[at], vectors[at + N / 2]);
    }
#pragma GCC unroll 16
    for (int at = 0; at < N; at++) vectors[at] = zipped[at];
  }
}

// Leaves the sums of the N vectors in their first N floats.
template <int N, int kLeft = kLanes> __attribute__((always_inline)) static inline void add_lanes(Floats* vectors) {
  if constexpr (kLeft > 1) {
#pragma GCC unroll 16
    for (int at = 0; at < N; at += 2) {
      const Floats a = vectors[at], b = vectors[std::min(at + 1, N - 1)];
      vectors[at / 2] = unzip<0>(a, b) + unzip<1>(a, b);
    }
    add_lanes<(N + 1) / 2, kLeft / 2>(vectors);
  }
}

static inline Index rounded_up(Index count, Index step) { return (count + step - 1) / step * step; }

struct Buffer {  // of floats that start on a cache line
  explicit Buffer(Index count) : memory(new float[count + 16]) {}
  std::unique_ptr<float[]> memory;
  float* data = (float*)(((uintptr_t)memory.get() + 63) / 64 * 64);
};

// Keeps each pointer in a register of its own. A shared index would cost x86 one more operation
// at each multiplication.
template <int N> static inline void advance(const float* (&pointers)[N], Index count) {
#pragma GCC unroll 8
  for (int at = 0; at < N; at++) {
    pointers[at] += count;
    asm("" : "+r"(pointers[at]));
  }
}

// On x86, the compiler would otherwise load it again for each multiplication.
static inline Floats in_register(Floats values) {
#if defined(__AVX__)
  asm("" : "+v"(values));
#endif
  return values;
}

// Into the second-level cache, which can wait for more lines at once than the first.
static inline void prefetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  asm volatile("");  // or GCC drops a function that only prefetches
}
