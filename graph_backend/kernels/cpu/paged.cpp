// Writing to a paged KV cache, and attention that reads its blocks where they lie.
#include <cmath>

namespace {

struct Attention {
  Index item_size, threads;
  void *query, *keys, *values, *output;
  const int32_t* tables;
  const Index *lengths, *query_ends;  // without the ends, each sequence has one new token
  Index tokens, batch, heads, kv_heads, key_size, value_size, blocks, block_size, table_width, window;
  double scale;

  Index end(Index row) const { return row < 0 ? 0 : query_ends ? query_ends[row] : row + 1; }
  Index first_seen(Index position) const { return window ? std::max<Index>(position + 1 - window, 0) : 0; }
};

// Up to kLanes queries that share their keys, one in each lane. They count heads, then tokens.
struct Task { Index row, kv_head, first_query; };

typedef int32_t Integers __attribute__((vector_size(kLanes * 4)));
constexpr int kSums = 8, kKeys = 4 * kSums;  // at once in the registers, and in one round

// For x <= 0, to float32's precision: 2^n times a polynomial in the remainder.
inline Floats exponential(Floats x) {
  const Floats shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;  // rounds n
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats sum = r * (1.f / 5040) + 1.f / 720;
#pragma GCC unroll 8
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) sum = sum * r + term;
  return x < -87.f ? Floats{} : sum * (Floats)(((Words)shifted + 127) << 23);
}

template <int N>
inline void add_values(Floats* output, Floats kept, const Floats* weights, const float* const* values,
                       Index count, Index d) {
  Floats sums[N];
#pragma GCC unroll 8
  for (int at = 0; at < N; at++) sums[at] = output[d + at] * kept;
  for (Index key = 0; key < count; key++) {
    const float* value[] = {values[key]};
    advance(value, d);
#pragma GCC unroll 8
    for (int at = 0; at < N; at++) sums[at] += weights[key] * value[0][at];
  }
#pragma GCC unroll 8
  for (int at = 0; at < N; at++) output[d + at] = sums[at];
}

template <typename T> void attend(const Attention& a, Task task, float* scratch) {
  const Index group = a.heads / a.kv_heads, start = a.end(task.row - 1), tokens = a.end(task.row) - start;
  const Index lanes = std::min<Index>(kLanes, tokens * group - task.first_query);
  Floats *queries = (Floats*)scratch, *output = queries + a.key_size;
  float* widened = (float*)(output + a.value_size);
  std::memset(scratch, 0, (a.key_size + a.value_size) * sizeof(Floats));
  Index places[kLanes];
  Integers positions = {};
  for (int lane = 0; lane < lanes; lane++) {
    const Index token = (task.first_query + lane) / group, head = (task.first_query + lane) % group;
    places[lane] = (start + token) * a.heads + task.kv_head * group + head;
    positions[lane] = a.lengths[task.row] - tokens + token;
    const T* query = (const T*)a.query + places[lane] * a.key_size;
    for (Index d = 0; d < a.key_size; d++) scratch[d * kLanes + lane] = widen(query[d]);
  }

  const Index end = positions[lanes - 1] + 1;
  const int32_t window = a.window && a.window < end ? a.window : end;
  Index position = a.first_seen(positions[0]), fetched = position;
  Index block = position / a.block_size, offset = position % a.block_size;
  const T *stored_keys[2 * kKeys], *stored_values[2 * kKeys];  // a ring, by position
  // A head's rows lie too far apart for the processor to guess the next.
  auto fetch_until = [&](Index until) {
    for (; fetched < std::min(until, end); fetched++) {
      const Index slot = a.tables[task.row * a.table_width + block] * a.block_size + offset;
      if (++offset == a.block_size) offset = 0, block++;
      const Index place = slot * a.kv_heads + task.kv_head;
      const T* key = stored_keys[fetched % (2 * kKeys)] = (const T*)a.keys + place * a.key_size;
      const T* value = stored_values[fetched % (2 * kKeys)] = (const T*)a.values + place * a.value_size;
      for (Index d = 0; d < a.key_size; d += 64 / sizeof(T)) prefetch(key + d);
      for (Index d = 0; d < a.value_size; d += 64 / sizeof(T)) prefetch(value + d);
    }
  };

  // Softmax in one pass: when a round finds a higher score, the sums so far are scaled down.
  Floats highest = Floats{} - 3e38f, total_weight = {};
  for (; position < end; position += kKeys) {
    const Index count = std::min<Index>(kKeys, end - position);
    Floats weights[kKeys], before = highest;
    for (Index first = 0; first < count; first += kSums) {
      fetch_until(position + first + 2 * kSums);
      const float* keys[kSums];
#pragma GCC unroll 8
      for (int at = 0; at < kSums; at++) {
        const T* key = stored_keys[std::min(position + first + at, end - 1) % (2 * kKeys)];
        keys[at] = as_floats(key, a.key_size, widened + at * a.key_size);
      }
      Floats sums[kSums] = {};
      Index d = 0;
      for (; d + 4 <= a.key_size; d += 4, advance(keys, 4))
#pragma GCC unroll 32
        for (int at = 0; at < 4 * kSums; at++) sums[at % kSums] += queries[d + at / kSums] * keys[at % kSums][at / kSums];
      for (; d < a.key_size; d++, advance(keys, 1))
#pragma GCC unroll 8
        for (int at = 0; at < kSums; at++) sums[at] += queries[d] * *keys[at];
#pragma GCC unroll 8
      for (int at = 0; at < kSums; at++) {
        const Integers back = positions - int32_t(position + first + at);
        const Floats score = (Words)back < uint32_t(window) ? sums[at] * float(a.scale) : Floats{} - INFINITY;
        weights[first + at] = score, highest = score > highest ? score : highest;
      }
    }
    const Floats kept = exponential(before - highest);
    const float* values[kKeys];
    total_weight *= kept;
    for (Index key = 0; key < count; key++) {
      total_weight += weights[key] = exponential(weights[key] - highest);
      const T* value = stored_values[(position + key) % (2 * kKeys)];
      values[key] = as_floats(value, a.value_size, widened + key * a.value_size);
    }
    Index d = 0;
    for (; d + kSums <= a.value_size; d += kSums) add_values<kSums>(output, kept, weights, values, count, d);
    for (; d < a.value_size; d++) add_values<1>(output, kept, weights, values, count, d);
  }
  for (Index d = 0; d < a.value_size; d++) output[d] /= total_weight;
  for (int lane = 0; lane < lanes; lane++)
    for (Index d = 0; d < a.value_size; d++)
      store(output[d][lane], (T*)a.output + places[lane] * a.value_size + d);
}

}  // namespace

extern "C" const char* paged_attention(const Attention* given) {
  const Attention a = *given;
  std::vector<Task> tasks;
  if (a.end(a.batch - 1) != a.tokens) return "a query's end is out of range";
  for (Index row = 0; row < a.batch; row++) {
    const Index length = a.lengths[row], tokens = a.end(row) - a.end(row - 1);
    if (tokens < 0 || a.end(row) > a.tokens) return "a query's end is out of range";
    if (length < tokens || length > a.table_width * a.block_size) return "a sequence's length is out of range";
    for (Index at = a.first_seen(length - tokens) / a.block_size; at * a.block_size < length; at++)
      if (Index block = a.tables[row * a.table_width + at]; block < 0 || block >= a.blocks)
        return "a KV block is out of range";
    for (Index kv_head = 0; kv_head < a.kv_heads; kv_head++)
      for (Index query = 0; query < tokens * a.heads / a.kv_heads; query += kLanes)
        tasks.push_back({row, kv_head, query});
  }
#pragma omp parallel num_threads(a.threads)
  {
    Buffer scratch((a.key_size + a.value_size) * (kLanes + kKeys));
    // A row's heads lie side by side, so one thread takes them all where there are many rows.
    const Index together = a.batch >= 4 * a.threads ? a.kv_heads : 1;
#pragma omp for schedule(dynamic, together) nowait
    for (size_t at = 0; at < tasks.size(); at++)
      (a.item_size == 4 ? attend<float> : attend<bfloat16>)(a, tasks[at], scratch.data);
  }
  return nullptr;
}

extern "C" const char* paged_kv_write(const Index* given) {
  struct Half { const char* from; char* to; Index bytes; };
  struct Call { const Index* slots; Index tokens, capacity; Half halves[2]; };
  const Call& call = *(const Call*)given;
  for (Index token = 0; token < call.tokens; token++)
    if (call.slots[token] < 0 || call.slots[token] >= call.capacity) return "a KV slot is out of range";
  for (auto [from, to, bytes] : call.halves)
    for (Index token = 0; token < call.tokens; token++)
      std::memmove(to + call.slots[token] * bytes, from + token * bytes, bytes);
  return nullptr;
}
