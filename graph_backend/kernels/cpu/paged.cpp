// Writing to a paged KV cache, and attention that reads its blocks where they lie.
#include <cmath>

namespace {

struct Attention {
  Index item_size, threads;
  void *query, *keys, *values, *output;
  const int32_t* tables;
  const Index* lengths;
  Index batch, heads, kv_heads, key_size, value_size, blocks, block_size, table_width, window;
  double scale;

  Index first(Index row) const { return window && lengths[row] > window ? lengths[row] - window : 0; }

  template <typename Visit> void each_slot(Index row, Visit visit) const {
    Index block = first(row) / block_size, offset = first(row) % block_size;
    for (Index token = 0, count = lengths[row] - first(row); token < count; token++) {
      visit(token, tables[row * table_width + block] * block_size + offset);
      if (++offset == block_size) offset = 0, block++;
    }
  }
};

constexpr Index kTokensAhead = 8;

// One head's keys or values, which lie too far apart for the processor to guess the next.
template <typename T> struct Rows {
  const T* head;
  Index size, step;
  const T* operator[](Index slot) const { return head + slot * step; }
  void fetch(Index slot) const {
    for (Index d = 0; d < size; d += 64 / sizeof(T)) prefetch((*this)[slot] + d);
  }
};

template <typename T> void attend(const Attention& a, Index row, Index head, Index* slots, float* scores) {
  const Index kv_head = head / (a.heads / a.kv_heads), count = a.lengths[row] - a.first(row);
  const Rows<T> keys{(const T*)a.keys + kv_head * a.key_size, a.key_size, a.kv_heads * a.key_size};
  const Rows<T> values{(const T*)a.values + kv_head * a.value_size, a.value_size, a.kv_heads * a.value_size};
  const T* query = (const T*)a.query + (row * a.heads + head) * keys.size;
  T* output = (T*)a.output + (row * a.heads + head) * values.size;
  a.each_slot(row, [&](Index token, Index slot) { slots[token] = slot; });

  float highest = -INFINITY, weights = 0;
  for (Index token = 0; token < count; token++) {
    if (token + kTokensAhead < count) keys.fetch(slots[token + kTokensAhead]);
    const T* key = keys[slots[token]];
    Floats products = {};
    Index d = 0;
    for (; d + kLanes <= keys.size; d += kLanes) products += load(query + d) * load(key + d);
    float dot = total(products);
    for (; d < keys.size; d++) dot += widen(query[d]) * widen(key[d]);
    scores[token] = dot * float(a.scale);
    highest = scores[token] > highest ? scores[token] : highest;
  }

  float* sum = scores + count;
  std::memset(sum, 0, values.size * sizeof(float));
  for (Index token = 0; token < count; token++) {
    if (token + kTokensAhead < count) values.fetch(slots[token + kTokensAhead]);
    const T* value = values[slots[token]];
    const float weight = std::exp(scores[token] - highest);
    weights += weight;
    Index d = 0;
    for (; d + kLanes <= values.size; d += kLanes) *(Floats*)(sum + d) += weight * load(value + d);
    for (; d < values.size; d++) sum[d] += weight * widen(value[d]);
  }
  for (Index d = 0; d < values.size; d++) store(sum[d] / weights, output + d);
}

}  // namespace

extern "C" const char* paged_attention(const Attention* given) {
  const Attention a = *given;
  Index longest = 0;
  for (Index row = 0; row < a.batch; row++) {
    Index length = a.lengths[row];
    if (length < 1 || length > a.table_width * a.block_size) return "a sequence's length is out of range";
    for (Index at = a.first(row) / a.block_size; at * a.block_size < length; at++)
      if (Index block = a.tables[row * a.table_width + at]; block < 0 || block >= a.blocks)
        return "a KV block is out of range";
    longest = length > longest ? length : longest;
  }
#pragma omp parallel num_threads(a.threads)
  {
    std::unique_ptr<Index[]> slots(new Index[longest]);
    std::unique_ptr<float[]> scratch(new float[longest + a.value_size]);
#pragma omp for schedule(dynamic, a.batch > 1 ? a.heads / a.kv_heads : 1) nowait
    for (Index task = 0; task < a.batch * a.heads; task++)
      (a.item_size == 4 ? attend<float> : attend<bfloat16>)(a, task / a.heads, task % a.heads, slots.get(), scratch.get());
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
