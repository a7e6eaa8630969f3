// Attention in float32, for a tile of queries at a time and only with the keys that they see.
//
// A token's row in `fused` holds its queries, keys and values. Scores are [keys, queries], so that
// a softmax runs down the lanes, and a key that a query does not see adds an exact 0 to its sums.

#include "vectors.h"

enum { QUERIES = 64 };

// Keys and values [layers, capacity, 2 × heads × size]
typedef struct {
  float *rows;
  long capacity;
} Memory;

typedef struct {
  long start, end, past;  // its rows in `fused`, and how many tokens came before those
  Memory origin, memory;  // where the past is, and where all is to be kept; either may be null
} Sequence;

typedef struct {
  long count, heads, group, size;  // tokens; heads of keys; heads of queries for each; their width
  long sequence_count;
  const Sequence *sequences;
  const long *ends;    // token i sees j if j <= i < ends[j]; if null, all of its sequence
  const float *turns;  // [count, size]: the cosines and then the sines of its position, or null
  float scale;
} Pass;

typedef struct {
  const Sequence *sequence;
  long head, first, count;  // a query's number is its token's row × group + its place in the group
  long lanes, seen;         // the count in whole vectors, and the number of keys
  float *queries, *turned, *keys, *values, *weights;
  int32_t *rows;  // of the keys in `fused`; those of the past lie before the sequence's start
} Tile;

INLINE long query_width(const Pass *p) { return p->heads * p->group * p->size; }
INLINE long memory_width(const Pass *p) { return 2 * p->heads * p->size; }
INLINE long fused_width(const Pass *p) { return query_width(p) + memory_width(p); }

INLINE long query_place(const Pass *p, const Tile *t, long query, long stride) {
  long number = t->first + query;
  return number / p->group * stride + (t->head * p->group + number % p->group) * p->size;
}

INLINE float *kept(const Pass *p, Memory memory, long layer, long token) {
  return memory.rows + (layer * memory.capacity + token) * memory_width(p);
}

static void product(float *to, const float *left, long row_stride, long step_stride,
                    const float *right, long rows, long columns, long steps) {
  Factors factors = {left, right, row_stride, step_stride, columns, steps};
  multiply(to, columns, factors, rows, columns, false, false);
}

// to [keys, lanes] = of_keys · of_queriesᵀ
static void match(const Pass *p, Tile *t, float *to, const float *of_keys,
                  const float *of_queries) {
  for (long query = 0; query < t->count; query += LANES)
    for (long n = 0; n < p->size; n += LANES)
      transpose(t->turned + n * t->lanes + query, t->lanes, of_queries + query * p->size + n,
                p->size, t->count - query);
  product(to, of_keys, p->size, 1, t->turned, t->seen, t->lanes, p->size);
}

// The rotary embedding of a token's queries and keys, or with a `sign` of -1 its inverse.
static void turn(const Pass *p, float *row, long token, float sign) {
  long half = p->size / 2;
  const float *cosines = p->turns + token * p->size, *sines = cosines + half;
  for (long head = 0; head < p->heads * (p->group + 1); head++, row += p->size)
    for (long n = 0; n < half; n += LANES) {
      vec x = AT(row + n), y = AT(row + half + n), sine = sign * AT(sines + n);
      AT(row + n) = x * AT(cosines + n) - y * sine;
      AT(row + half + n) = y * AT(cosines + n) + x * sine;
    }
}

INLINE void prefetch(const float *from, long count) {
  for (long n = 0; n < count; n += LINE / sizeof(float)) __builtin_prefetch(from + n);
}

INLINE const float *key_of(const Pass *p, const Tile *t, const float *fused, long layer, long key) {
  const Sequence *s = t->sequence;
  long row = t->rows[least(key, t->seen - 1)];
  const float *all = row < s->start ? kept(p, s->origin, layer, row - s->start + s->past)
                                    : fused + row * fused_width(p) + query_width(p);
  return all + t->head * p->size;
}

static void gather(const Pass *p, Tile *t, const float *fused, long layer) {
  const Sequence *s = t->sequence;
  long first = t->first / p->group, last = (t->first + t->count - 1) / p->group;
  long size = p->size, to_value = p->heads * size;
  for (long query = 0; query < t->count; query++)
    prefetch(fused + query_place(p, t, query, fused_width(p)), size);
  t->seen = 0;
  for (long row = s->start - s->past; row < (p->ends ? last + 1 : s->end); row++)
    if (row < s->start || !p->ends || p->ends[row] > first) t->rows[t->seen++] = row;
  for (long key = 0; key < t->seen; key++) {
    const float *from = key_of(p, t, fused, layer, key);
    const float *later = key_of(p, t, fused, layer, key + 8);
    prefetch(later, size);
    prefetch(later + to_value, size);
    for (long n = 0; n < size; n += LANES) {
      AT(t->keys + key * size + n) = AT(from + n);
      AT(t->values + key * size + n) = AT(from + to_value + n);
    }
  }
  for (long query = 0; query < t->count; query++) {
    const float *from = fused + query_place(p, t, query, fused_width(p));
    for (long n = 0; n < size; n += LANES)
      AT(t->queries + query * size + n) = p->scale * AT(from + n);
  }
}

static void weigh(const Pass *p, Tile *t) {
  match(p, t, t->weights, t->keys, t->queries);
  for (long lane = 0; lane < t->lanes; lane += LANES) {
    ints tokens;
    for (int n = 0; n < LANES; n++)
      tokens[n] = (t->first + least(lane + n, t->count - 1)) / p->group;
    float *column = t->weights + lane;
    vec most = splat(-INFINITY), sum = {};
    for (long key = 0; key < t->seen; key++) {
      int32_t row = t->rows[key];
      vec score = AT(column + key * t->lanes);
      if (p->ends && row >= t->sequence->start)
        score = pick((tokens >= row) & (tokens < (int32_t)p->ends[row]), score, splat(-INFINITY));
      AT(column + key * t->lanes) = score;
      most = pick(score > most, score, most);
    }
    for (long at = 0; at < t->seen * t->lanes; at += t->lanes)
      sum += AT(column + at) = exponential(AT(column + at) - most);
    vec share = 1.0f / sum;
    for (long at = 0; at < t->seen * t->lanes; at += t->lanes) AT(column + at) *= share;
  }
}

// The most keys that a tile can see, in whole lines of the cache.
static long most_keys(const Pass *p) {
  long most = 0;
  for (const Sequence *s = p->sequences; s < p->sequences + p->sequence_count; s++)
    if (s->past + s->end - s->start > most) most = s->past + s->end - s->start;
  return parts(most, 16) * 16;
}

static long tile_floats(const Pass *p) {
  return 2 * QUERIES * p->size + most_keys(p) * (2 * p->size + QUERIES + 1);
}

static Tile tile_in(const Pass *p, float *room) {
  Tile t = {.queries = room, .turned = room + QUERIES * p->size};
  t.keys = t.turned + QUERIES * p->size;
  t.values = t.keys + most_keys(p) * p->size;
  t.weights = t.values + most_keys(p) * p->size;
  t.rows = (int32_t *)(t.weights + most_keys(p) * QUERIES);
  return t;
}

// Threads take the tiles in turn, so that the same ones add to the same sums in every run.
static bool next_tile(const Pass *p, Tile *t) {
  int steps = t->sequence ? omp_get_num_threads() : omp_get_thread_num();
  if (!t->sequence) t->sequence = p->sequences;
  for (; steps; steps--) {
    if (++t->head < p->heads) continue;
    t->head = 0;
    if ((t->first += QUERIES) < t->sequence->end * p->group) continue;
    if (++t->sequence == p->sequences + p->sequence_count) return false;
    t->first = t->sequence->start * p->group;
  }
  t->count = least(QUERIES, t->sequence->end * p->group - t->first);
  t->lanes = parts(t->count, LANES) * LANES;
  return true;
}

static void remember(const Pass *p, const Sequence *s, const float *fused, long layer) {
  long bytes = memory_width(p) * sizeof(float);
  if (s->past && s->origin.rows != s->memory.rows)
    memcpy(kept(p, s->memory, layer, 0), kept(p, s->origin, layer, 0), s->past * bytes);
  for (long row = s->start; row < s->end; row++)
    memcpy(kept(p, s->memory, layer, s->past + row - s->start),
           fused + row * fused_width(p) + query_width(p), bytes);
}

// Turns `fused` in place, and writes `mixed` [count, query width].
int attend(const Pass *p, float *fused, number *mixed, long layer, int threads) {
  long floats = tile_floats(p);
  float *room = aligned_alloc(LINE, threads * floats * sizeof(float));
  if (!room) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
  {
    if (p->turns) {
#pragma omp for
      for (long row = 0; row < p->count; row++) turn(p, fused + row * fused_width(p), row, 1);
    }
#pragma omp for nowait
    for (long n = 0; n < p->sequence_count; n++)
      if (p->sequences[n].memory.rows) remember(p, p->sequences + n, fused, layer);
    for (Tile t = tile_in(p, room + omp_get_thread_num() * floats); next_tile(p, &t);) {
      gather(p, &t, fused, layer);
      weigh(p, &t);
      product(t.queries, t.weights, 1, t.lanes, t.values, t.count, p->size, t.seen);
      for (long query = 0; query < t.count; query++) {
        number *to = mixed + query_place(p, &t, query, query_width(p));
        for (long n = 0; n < p->size; n += LANES)
          store(to + n, AT(t.queries + query * p->size + n));
      }
    }
  }
  free(room);
  return DONE;
}

// Adds rows of one head to a thread's gradient of the keys and values.
static void scatter(const Pass *p, const Tile *t, float *to, const float *from) {
  for (long key = 0; key < t->seen; key++)
    for (long n = 0; n < p->size; n += LANES)
      AT(to + t->rows[key] * memory_width(p) + n) += AT(from + key * p->size + n);
}

static void tile_backward(const Pass *p, Tile *t, const number *to_mixed, float *spare,
                          float *to_fused, float *to_memory) {
  long size = p->size, lanes = t->lanes;
  float *to_outputs = spare, *to_scores = spare + QUERIES * size;
  for (long query = 0; query < t->count; query++) {
    const number *from = to_mixed + query_place(p, t, query, query_width(p));
    for (long n = 0; n < size; n += LANES) AT(to_outputs + query * size + n) = load(from + n);
  }
  match(p, t, to_scores, t->values, to_outputs);
  for (long lane = 0; lane < lanes; lane += LANES) {
    vec mean = {};
    for (long at = lane; at < t->seen * lanes; at += lanes)
      mean += AT(t->weights + at) * AT(to_scores + at);
    for (long at = lane; at < t->seen * lanes; at += lanes)
      AT(to_scores + at) = AT(t->weights + at) * (AT(to_scores + at) - mean);
  }
  product(t->values, t->weights, lanes, 1, to_outputs, t->seen, size, t->count);
  scatter(p, t, to_memory + (p->heads + t->head) * size, t->values);
  product(t->values, to_scores, lanes, 1, t->queries, t->seen, size, t->count);
  scatter(p, t, to_memory + t->head * size, t->values);
  product(t->queries, to_scores, 1, lanes, t->keys, t->count, size, t->seen);
  for (long query = 0; query < t->count; query++) {
    float *to = to_fused + query_place(p, t, query, fused_width(p));
    for (long n = 0; n < size; n += LANES)
      AT(to + n) = p->scale * AT(t->queries + query * size + n);
  }
}

// For sequences without a past, and `fused` as `attend` left it. The weights are computed again,
// so that memory stays linear.
int attend_backward(const Pass *p, const float *fused, const number *to_mixed, number *to_fused,
                    int threads) {
  long width = fused_width(p), memory = p->count * memory_width(p);
  long floats = memory + tile_floats(p) + QUERIES * (p->size + most_keys(p));
  float *room = aligned_alloc(LINE, (threads * floats + p->count * width) * sizeof(float));
  if (!room) return NO_MEMORY;
  float *sums = room + threads * floats;
#pragma omp parallel num_threads(threads)
  {
    float *own = memset(room + omp_get_thread_num() * floats, 0, memory * sizeof(float));
    for (Tile t = tile_in(p, own + memory); next_tile(p, &t);) {
      gather(p, &t, fused, 0);
      weigh(p, &t);
      tile_backward(p, &t, to_mixed, own + memory + tile_floats(p), sums, own);
    }
#pragma omp barrier
#pragma omp for
    for (long token = 0; token < p->count; token++) {
      float *row = sums + token * width;
      for (long n = 0; n < memory_width(p); n += LANES) {
        vec sum = {};
        for (int thread = 0; thread < omp_get_num_threads(); thread++)
          sum += AT(room + thread * floats + token * memory_width(p) + n);
        AT(row + query_width(p) + n) = sum;
      }
      turn(p, row, token, -1);
      for (long n = 0; n < width; n += LANES) store(to_fused + token * width + n, AT(row + n));
    }
  }
  free(room);
  return DONE;
}
