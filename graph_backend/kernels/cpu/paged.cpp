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

template <typename T> void attend(const Attention& a, Index row, Index head, float* scratch) {
  const Index kv_head = head / (a.heads / a.kv_heads), count = a.lengths[row] - a.first(row);
  const Index key_size = a.key_size, value_size = a.value_size;
  float *query = scratch, *sum = query + key_size, *scores = sum + value_size;
  for (Index d = 0; d < key_size; d++)
    query[d] = widen(((const T*)a.query)[(row * a.heads + head) * key_size + d]);
  float highest = -INFINITY, total = 0;
  a.each_slot(row, [&](Index token, Index slot) {
    const T* key = (const T*)a.keys + (slot * a.kv_heads + kv_head) * key_size;
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (Index d = 0; d < key_size; d++) dot += query[d] * widen(key[d]);
    scores[token] = dot * float(a.scale);
    highest = scores[token] > highest ? scores[token] : highest;
  });
  for (Index token = 0; token < count; token++) total += scores[token] = std::exp(scores[token] - highest);
  for (Index d = 0; d < value_size; d++) sum[d] = 0;
  a.each_slot(row, [&](Index token, Index slot) {
    const T* value = (const T*)a.values + (slot * a.kv_heads + kv_head) * value_size;
    const float weight = scores[token];
#pragma omp simd
    for (Index d = 0; d < value_size; d++) sum[d] += weight * widen(value[d]);
  });
  for (Index d = 0; d < value_size; d++)
    store(sum[d] / total, (T*)a.output + (row * a.heads + head) * value_size + d);
}

}  // namespace

extern "C" const char* paged_attention(const Attention* given) {
  const Attention a = *given;
  Index longest = 0;
  for (Index row = 0; row < a.batch; row++) {
    Index length = a.lengths[row];
    if (length < 1 || length > a.table_width * a.block_size) return "a length is out of range";
    for (Index at = a.first(row) / a.block_size; at * a.block_size < length; at++)
      if (Index block = a.tables[row * a.table_width + at]; block < 0 || block >= a.blocks)
        return "a block is out of range";
    longest = length > longest ? length : longest;
  }
#pragma omp parallel num_threads(a.threads)
  {
    std::unique_ptr<float[]> scratch(new float[a.key_size + a.value_size + longest]);
#pragma omp for schedule(dynamic, a.batch > 1 ? a.heads / a.kv_heads : 1) nowait
    for (Index task = 0; task < a.batch * a.heads; task++)
      (a.item_size == 4 ? attend<float> : attend<bfloat16>)(a, task / a.heads, task % a.heads, scratch.get());
  }
  return nullptr;
}

extern "C" const char* paged_kv_write(const Index* given) {
  struct Rows { const char* from; char* to; Index bytes; };
  struct Call { const Index* slots; Index tokens, capacity; Rows halves[2]; };
  const Call& call = *(const Call*)given;
  for (Index token = 0; token < call.tokens; token++)
    if (call.slots[token] < 0 || call.slots[token] >= call.capacity) return "a slot is out of range";
  for (auto [from, to, bytes] : call.halves)
    for (Index token = 0; token < call.tokens; token++)
      std::memmove(to + call.slots[token] * bytes, from + token * bytes, bytes);
  return nullptr;
}
