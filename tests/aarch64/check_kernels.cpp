// The tuned kernels against plain loops, for a processor on which torch cannot be emulated quickly.
#include <cstdio>
#include <random>

#include "numbers.h"
// The rest needs numbers.h.
#include "linear.cpp"
#include "paged.cpp"
#include "replay.h"

static std::mt19937 generator(0);
static Index between(Index low, Index high) { return low + generator() % (high - low + 1); }
static Index checked = 0, wrong = 0;

static float widen(float16 value) { return bits_as<__fp16>(value); }
static void store(float value, float16* to) { *to = bits_as<float16>(__fp16(value)); }
template <typename T> constexpr Dtype kDtype = sizeof(T) == 4 ? kFloat32 : std::is_same_v<T, bfloat16> ? kBfloat16 : kFloat16;

template <typename T> static std::vector<T> random_values(Index count) {
  std::vector<T> values(count);
  for (T& value : values) store(between(-1000, 1000) / 500.f, &value);
  return values;
}

template <typename T> static void expect(T got, double expected) {
  double allowed = 3e-4 + std::abs(expected) * (sizeof(T) == 4 ? 1e-5 : 1. / 256);
  checked++, wrong += !(std::abs(widen(got) - expected) <= allowed);
}

template <typename T, typename W> static void check_linear(bool has_experts) {
  Index rows = between(1, 60), depth = between(1, 200), columns = between(1, 150), experts = 3;
  if (between(0, 30) == 0) depth += kDeepest, columns = between(1, 20);
  auto x = random_values<T>(rows * depth);
  auto weights = random_values<W>(experts * columns * depth);
  auto bias = random_values<T>(columns), output = random_values<T>(rows * columns);
  std::vector<Index> chosen(rows);
  for (Index& expert : chosen) expert = has_experts ? between(0, experts - 1) : 0;
  Index words[] = {kDtype<T>, kDtype<W>, 2, Index(x.data()), rows, depth, has_experts ? experts : 1,
                   has_experts ? Index(chosen.data()) : 0,
                   Index(weights.data()), Index(bias.data()), Index(output.data()), columns};
  std::vector<Index> tape = {0, Index(std::size(words))};
  for (Index word : words) tape.insert(tape.end(), {0, word});
  Index zero = 0, last;
  auto function = &linear;
  wrong += replay(tape.data(), tape.size(), &function, &zero, &last) != nullptr;
  for (Index row = 0; row < rows; row++)
    for (Index column = 0; column < columns; column++) {
      const W* weight = &weights[(chosen[row] * columns + column) * depth];
      double sum = widen(bias[column]);
      for (Index k = 0; k < depth; k++) sum += double(widen(x[row * depth + k])) * widen(weight[k]);
      expect(output[row * columns + column], sum);
    }
}

// The cache is filled through `paged_kv_write`, with its blocks in reverse order.
template <typename T> static void check_attention(bool is_prefill, bool is_latent = false) {
  Index length = between(1, is_latent ? 800 : 70), block_size = between(1, 20), window = is_latent ? 0 : between(0, 20);
  Index kv_heads = is_latent ? 1 : between(1, 3), group = between(1, 3), heads = kv_heads * group;
  Index step = between(0, 1) ? 4 : 1;  // whole vectors take another path
  Index key_size = step * between(1, 40 / step), value_size = step * between(1, 40 / step), blocks = length / block_size + 1;
  Index key_row = kv_heads * key_size, value_row = kv_heads * value_size, item = sizeof(T);
  auto keys = random_values<T>(length * key_row), values = random_values<T>(length * value_row);
  Index tokens = is_prefill ? between(1, length) : 1;
  auto query = random_values<T>(tokens * heads * key_size), output = random_values<T>(tokens * heads * value_size);
  auto latent_query = random_values<T>(tokens * heads * value_size);
  std::vector<T> key_cache(blocks * block_size * key_row), value_cache(blocks * block_size * value_row);
  std::vector<int32_t> table(blocks);
  std::vector<Index> slots(length);
  for (Index at = 0; at < blocks; at++) table[at] = blocks - 1 - at;
  for (Index at = 0; at < length; at++) slots[at] = table[at / block_size] * block_size + at % block_size;
  Index write[] = {Index(slots.data()), length, blocks * block_size,
                   Index(keys.data()), Index(key_cache.data()), key_row * item,
                   Index(values.data()), Index(value_cache.data()), value_row * item};
  Attention call = {item, 2, query.data(), key_cache.data(), value_cache.data(), output.data(),
                    is_latent ? latent_query.data() : nullptr, table.data(), &length, is_prefill ? &tokens : nullptr, tokens, 1, heads, kv_heads, key_size, value_size,
                    blocks, block_size, blocks, window, 0.25};
  wrong += paged_kv_write(write) || paged_attention(&call);
  for (Index head = 0; head < tokens * heads; head++) {
    Index seen = length - tokens + head / heads + 1;
    std::vector<double> sum(value_size);
    double weights = 0;
    for (Index at = window && seen > window ? seen - window : 0; at < seen; at++) {
      Index row = at * kv_heads + head % heads / group;
      double dot = 0;
      for (Index d = 0; d < key_size; d++)
        dot += double(widen(query[head * key_size + d])) * widen(keys[row * key_size + d]);
      for (Index d = 0; is_latent && d < value_size; d++)
        dot += double(widen(latent_query[head * value_size + d])) * widen(values[row * value_size + d]);
      double weight = std::exp(dot * call.scale);
      weights += weight;
      for (Index d = 0; d < value_size; d++) sum[d] += weight * widen(values[row * value_size + d]);
    }
    for (Index d = 0; d < value_size; d++) expect(output[head * value_size + d], sum[d] / weights);
  }
}

int main() {
  for (int round = 0; round < 200; round++) {
    check_linear<float, float>(round % 2), check_linear<bfloat16, bfloat16>(round % 2);
    check_linear<float, bfloat16>(round % 2), check_linear<float, float16>(round % 2);
    check_attention<float>(round % 2), check_attention<bfloat16>(round % 2);
    check_attention<float>(false, true), check_attention<bfloat16>(false, true);
  }
  std::printf("%ld values checked, %ld wrong\n", checked, wrong);
  return wrong != 0;
}
