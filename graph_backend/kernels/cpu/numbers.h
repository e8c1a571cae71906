// Shared by the CPU kernels. They use no torch header and no intrinsic: they build in a second,
// and for any processor that the compiler has vectors for.
#include <cstdint>
#include <cstring>
#include <memory>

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
