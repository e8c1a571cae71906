// Writing to a paged KV cache, and attention that reads its blocks where they lie.
#include <cmath>

namespace {

struct Attention {
  Index item_size, threads;
  void *query, *keys, *values, *output;
  void* latent_query;  // in latent attention, the part of the query that the values are keys to
  const int32_t* tables;
  const Index *lengths, *query_ends;  // without the ends, each sequence has one new token
  Index tokens, batch, heads, kv_heads, key_size, value_size, blocks, block_size, table_width, window;
  double scale;

  Index end(Index row) const { return row < 0 ? 0 : query_ends ? query_ends[row] : row + 1; }
  Index first_seen(Index position) const { return window ? std::max<Index>(position + 1 - window, 0) : 0; }
};

// Up to kLanes queries that share their keys, one in each lane. They count heads, then tokens.
// A task may take only one of the `parts` of its context.
struct Task { Index row, kv_head, first_query, part, parts; };

typedef int32_t Integers __attribute__((vector_size(kLanes * 4)));
constexpr int kSums = 8, kKeys = 4 * kSums;  // at once in the registers, and in one round
constexpr Index kEnoughTasks = 16, kShortestPart = 256;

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

// Not inlined, or its pointers would not all get a register.
__attribute__((noinline)) void add_scores(Floats* scores, const Floats* queries, const float* const* rows, Index size) {
  Floats sums[kSums];
  const float* keys[kSums];
#pragma GCC unroll 8
  for (int at = 0; at < kSums; at++) sums[at] = scores[at], keys[at] = rows[at];
  Index d = 0;
  for (; d + 4 <= size; d += 4, advance(keys, 4))
#pragma GCC unroll 32
    for (int at = 0; at < 4 * kSums; at++) sums[at % kSums] += queries[d + at / kSums] * keys[at % kSums][at / kSums];
  for (; d < size; d++, advance(keys, 1))
#pragma GCC unroll 8
    for (int at = 0; at < kSums; at++) sums[at] += queries[d] * *keys[at];
#pragma GCC unroll 8
  for (int at = 0; at < kSums; at++) scores[at] = sums[at];
}

// Which query is in each lane: its place among all, and its position in its sequence.
struct Lanes {
  Lanes(const Attention& a, Task task) {
    const Index group = a.heads / a.kv_heads, start = a.end(task.row - 1), tokens = a.end(task.row) - start;
    count = std::min<Index>(kLanes, tokens * group - task.first_query);
    for (int lane = 0; lane < count; lane++) {
      const Index token = (task.first_query + lane) / group, head = (task.first_query + lane) % group;
      places[lane] = (start + token) * a.heads + task.kv_head * group + head;
      positions[lane] = a.lengths[task.row] - tokens + token;
    }
  }
  template <typename T> void read(const T* queries, Index size, Floats* to) const {
    std::memset(to, 0, size * sizeof(Floats));
    for (int lane = 0; lane < count; lane++)
      for (Index d = 0; d < size; d++) ((float*)to)[d * kLanes + lane] = widen(queries[places[lane] * size + d]);
  }
  Index count, places[kLanes];
  Integers positions = {};
};

// `output` gets the weighted sum of the values, and after it the highest score and the total weight.
// `a` is a copy, or each store of a vector would make the compiler read its fields again.
template <typename T, bool kIsLatent>
__attribute__((flatten)) void attend(const Attention a, Task task, float* scratch, Floats* output) {
  const Lanes lanes(a, task);
  const Integers positions = lanes.positions;
  Floats *queries = (Floats*)scratch, *latent_queries = queries + a.key_size;
  float* widened_keys = (float*)(latent_queries + kIsLatent * a.value_size);
  float* widened_values = widened_keys + kIsLatent * kSums * a.key_size;  // only latents need both at once
  lanes.read((const T*)a.query, a.key_size, queries);
  if (kIsLatent) lanes.read((const T*)a.latent_query, a.value_size, latent_queries);
  std::memset(output, 0, a.value_size * sizeof(Floats));

  const Index earliest = a.first_seen(positions[0]), last = positions[lanes.count - 1], span = last + 1 - earliest;
  const int32_t window = a.window && a.window <= last ? a.window : last + 1;
  const Index end = earliest + span * (task.part + 1) / task.parts;
  Index position = earliest + span * task.part / task.parts, fetched = position;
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
    const float* values[kKeys];
    auto value_of = [&](Index key) {
      const T* value = stored_values[(position + key) % (2 * kKeys)];
      return as_floats(value, a.value_size, widened_values + key * a.value_size);
    };
    for (Index first = 0; first < count; first += kSums) {
      fetch_until(position + first + 2 * kSums);
      const float* keys[kSums];
#pragma GCC unroll 8
      for (int at = 0; at < kSums; at++) {
        const T* key = stored_keys[std::min(position + first + at, end - 1) % (2 * kKeys)];
        keys[at] = as_floats(key, a.key_size, widened_keys + at * a.key_size);
      }
      Floats sums[kSums] = {};
      add_scores(sums, queries, keys, a.key_size);
      if (kIsLatent) {
#pragma GCC unroll 8
        for (int at = 0; at < kSums; at++) keys[at] = values[first + at] = value_of(std::min(first + at, count - 1));
        add_scores(sums, latent_queries, keys, a.value_size);
      }
#pragma GCC unroll 8
      for (int at = 0; at < kSums; at++) {
        const Integers back = positions - int32_t(position + first + at);
        const Floats score = (Words)back < uint32_t(window) ? sums[at] * float(a.scale) : Floats{} - INFINITY;
        weights[first + at] = score, highest = score > highest ? score : highest;
      }
    }
    const Floats kept = exponential(before - highest);
    total_weight *= kept;
    for (Index key = 0; key < count; key++) {
      total_weight += weights[key] = exponential(weights[key] - highest);
      if (!kIsLatent) values[key] = value_of(key);
    }
    Index d = 0;
    for (; d + kSums <= a.value_size; d += kSums) add_values<kSums>(output, kept, weights, values, count, d);
    for (; d < a.value_size; d++) add_values<1>(output, kept, weights, values, count, d);
  }
  output[a.value_size] = highest, output[a.value_size + 1] = total_weight;
}

// From what `attend` gave for each of the task's parts, one after another.
template <typename T> void finish(const Attention a, Task task, Floats* output) {
  Floats &highest = output[a.value_size], &total_weight = output[a.value_size + 1];
  for (Index part = 1; part < task.parts; part++) {
    const Floats *other = output + part * (a.value_size + 2), its_highest = other[a.value_size];
    const Floats of_both = its_highest > highest ? its_highest : highest;
    const Floats kept = exponential(highest - of_both), taken = exponential(its_highest - of_both);
    for (Index d = 0; d < a.value_size; d++) output[d] = output[d] * kept + other[d] * taken;
    highest = of_both, total_weight = total_weight * kept + other[a.value_size + 1] * taken;
  }
  const Lanes lanes(a, task);
  for (Index d = 0; d < a.value_size; d++) output[d] /= total_weight;
  for (int lane = 0; lane < lanes.count; lane++)
    for (Index d = 0; d < a.value_size; d++)
      store(output[d][lane], (T*)a.output + lanes.places[lane] * a.value_size + d);
}

template <typename T> void run_tasks(const Attention& a, const std::vector<Task>& tasks) {
  const Index result_size = a.value_size + 2;
  const bool has_parts = std::any_of(tasks.begin(), tasks.end(), [](Task task) { return task.parts > 1; });
  Buffer results((has_parts ? tasks.size() : 0) * result_size * kLanes);
#pragma omp parallel num_threads(a.threads)
  {
    Buffer scratch(result_size * kLanes + (a.key_size + a.value_size) * (kLanes + kKeys));
    // A row's heads lie side by side, so one thread takes them all where there are many rows.
    const Index together = a.batch >= 4 * a.threads ? a.kv_heads : 1;
#pragma omp for schedule(dynamic, together) nowait
    for (size_t at = 0; at < tasks.size(); at++) {
      Floats* result = has_parts ? (Floats*)results.data + at * result_size : (Floats*)scratch.data;
      (a.latent_query ? attend<T, true> : attend<T, false>)(a, tasks[at], scratch.data + result_size * kLanes, result);
      if (!has_parts) finish<T>(a, tasks[at], result);
    }
  }
  for (size_t at = 0; has_parts && at < tasks.size(); at += tasks[at].parts)
    finish<T>(a, tasks[at], (Floats*)results.data + at * result_size);
}

// A decode step may have too few queries for each key to fill the lanes. A vector then runs along
// a head. One call takes `count` KV heads of one sequence.
bool has_few_queries(const Attention& a) {
  const bool has_whole_vectors = a.key_size % kLanes == 0 && a.value_size % kLanes == 0;
  return !a.query_ends && !a.latent_query && has_whole_vectors && a.heads / a.kv_heads <= kLanes / 2;
}

// Turns scores into weights that add up to one.
void softmax(float* scores, Index padded) {
  Floats highest = Floats{} - 3e38f, total = {};
  for (Index at = 0; at < padded; at += kLanes) highest = load(scores + at) > highest ? load(scores + at) : highest;
  float top = highest[0];
  for (int lane = 1; lane < kLanes; lane++) top = std::max<float>(top, highest[lane]);
  for (Index at = 0; at < padded; at += kLanes) {
    const Floats weights = exponential(load(scores + at) - top);
    store(weights, scores + at), total += weights;
  }
  add_lanes<1>(&total);
  const float share = 1 / total[0];
  for (Index at = 0; at < padded; at += kLanes) store(load(scores + at) * share, scores + at);
}

// N vectors at a time share the work of finding their key.
template <int N, typename T> __attribute__((always_inline))
inline void add_dots(Floats* dots, const float* query, const T* keys, const Index* places, Index size) {
  Floats asked[N];
#pragma GCC unroll 4
  for (int n = 0; n < N; n++) asked[n] = load(query + n * kLanes);
#pragma GCC unroll 16
  for (int key = 0; key < kLanes; key++)
#pragma GCC unroll 4
    for (int n = 0; n < N; n++) dots[key] += asked[n] * load(keys + places[key] * size + n * kLanes);
}

template <int N, typename T>
inline void add_rows(float* sums, const float* weights, const T* values, const Index* places, Index count, Index size) {
  Floats parts[N];
#pragma GCC unroll 4
  for (int n = 0; n < N; n++) parts[n] = load(sums + n * kLanes);
  for (Index key = 0; key < count; key++)
#pragma GCC unroll 4
    for (int n = 0; n < N; n++) parts[n] += weights[key] * load(values + places[key] * size + n * kLanes);
#pragma GCC unroll 4
  for (int n = 0; n < N; n++) store(parts[n], sums + n * kLanes);
}

template <typename T> void attend_along_heads(const Attention a, Index row, Index first_head, Index count) {
  const Index group = a.heads / a.kv_heads, queries = count * group, first_query = row * a.heads + first_head * group;
  const Index start = a.first_seen(a.lengths[row] - 1), length = a.lengths[row] - start, padded = rounded_up(length, kLanes);
  // Where each token's first head lies. The last token also stands in for those after it.
  std::vector<Index> places(padded + kLanes);
  for (Index at = 0, block = start / a.block_size, offset = start % a.block_size; at < padded + kLanes; at++) {
    places[at] = at < length ? (a.tables[row * a.table_width + block] * a.block_size + offset) * a.kv_heads + first_head
                             : places[at - 1];
    if (++offset == a.block_size) offset = 0, block++;
  }
  Buffer memory(queries * (padded + a.value_size + a.key_size));
  float *scores = memory.data, *sums = scores + queries * padded;
  const float* query = as_floats((const T*)a.query + first_query * a.key_size, queries * a.key_size, sums + queries * a.value_size);
  const T *keys = (const T*)a.keys, *values = (const T*)a.values;
  // Each query fetches its share of the tokens that come next.
  auto fetch = [&](const T* cache, Index size, Index next, Index q) {
    for (Index at = next + kLanes * q / queries; at < next + kLanes * (q + 1) / queries; at++)
      for (Index d = 0; d < count * size; d += 64 / sizeof(T)) prefetch(cache + places[at] * size + d);
  };

  for (Index at = 0; at < padded; at += kLanes)
    for (Index q = 0; q < queries; q++) {
      at + kLanes < padded ? fetch(keys, a.key_size, at + kLanes, q) : fetch(values, a.value_size, 0, q);
      Floats dots[kLanes] = {};
      const T* head = keys + q / group * a.key_size;
      const float* asked = query + q * a.key_size;
      Index d = 0;
      for (; d + 4 * kLanes <= a.key_size; d += 4 * kLanes) add_dots<4>(dots, asked + d, head + d, &places[at], a.key_size);
      for (; d < a.key_size; d += kLanes) add_dots<1>(dots, asked + d, head + d, &places[at], a.key_size);
      add_lanes<kLanes>(dots);
      store(dots[0] * float(a.scale), scores + q * padded + at);
    }
  for (Index q = 0; q < queries; q++) {
    std::fill(scores + q * padded + length, scores + (q + 1) * padded, -INFINITY);
    softmax(scores + q * padded, padded);
  }
  std::fill(sums, sums + queries * a.value_size, 0.f);
  for (Index at = 0; at < padded; at += kLanes)
    for (Index q = 0; q < queries; q++) {
      fetch(values, a.value_size, at + kLanes, q);
      for (Index d = 0, step; d < a.value_size; d += step) {
        step = (a.value_size - d >= 4 * kLanes ? 4 : 1) * kLanes;
        (step > kLanes ? add_rows<4, T> : add_rows<1, T>)(sums + q * a.value_size + d, scores + q * padded + at,
            values + q / group * a.value_size + d, &places[at], std::min<Index>(kLanes, length - at), a.value_size);
      }
    }
  for (Index at = 0; at < queries * a.value_size; at += kLanes)
    store(load(sums + at), (T*)a.output + first_query * a.value_size + at);
}

template <typename T> void run_along_heads(const Attention& a) {
  // A token's heads lie side by side, so one thread takes them all where there are many rows.
  const Index together = a.batch >= 2 * a.threads ? a.kv_heads : 1;
#pragma omp parallel for schedule(dynamic) num_threads(a.threads)
  for (Index head = 0; head < a.batch * a.kv_heads; head += together)
    attend_along_heads<T>(a, head / a.kv_heads, head % a.kv_heads, together);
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
    if (has_few_queries(a)) continue;
    // All heads share a latent, so a few rows would leave threads idle.
    const Index wanted = a.latent_query ? kEnoughTasks / (a.batch * ((a.heads + kLanes - 1) / kLanes)) : 1;
    const Index parts = std::max<Index>(std::min(wanted, (length - a.first_seen(length - 1)) / kShortestPart), 1);
    for (Index kv_head = 0; kv_head < a.kv_heads; kv_head++)
      for (Index query = 0; query < tokens * a.heads / a.kv_heads; query += kLanes)
        for (Index part = 0; part < parts; part++) tasks.push_back({row, kv_head, query, part, parts});
  }
  if (has_few_queries(a)) (a.item_size == 4 ? run_along_heads<float> : run_along_heads<bfloat16>)(a);
  else (a.item_size == 4 ? run_tasks<float> : run_tasks<bfloat16>)(a, tasks);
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
