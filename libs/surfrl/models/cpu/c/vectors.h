// Vectors, and the one block of products that all kernels are made of.
//
// A `number` has the model's precision. A word is 32 bits: one float, or two bfloat16 numbers that
// are neighbours along the summed axis. Every width is a multiple of 16. Sums are in float32.

#pragma once
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// A block of ROWS × VECTORS sums fills the registers.
#ifdef __AVX512F__
enum { LANES = 16, VECTORS = 4 };
#define splat(x) ((vec)_mm512_set1_ps(x))
#else
enum { LANES = 8, VECTORS = 2 };
#define splat(x) ((vec)_mm256_set1_ps(x))
#endif
enum { ROWS = 6, PANEL = LANES * VECTORS, LINE = 64 };
enum { DONE, NO_MEMORY };  // what a kernel returns

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float word;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));
#define AT(address) (*(vec *)(address))

#ifdef __AVX512BF16__
typedef uint16_t number;
enum { PAIR = 2 };
INLINE ints bits(const number *from) {
  return (ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
}
INLINE vec load(const number *from) { return (vec)(bits(from) << 16); }
INLINE void store(number *to, vec x) {
  _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(x));
}
INLINE vec words(const number *first, const number *second) {
  return (vec)(second ? bits(first) | bits(second) << 16 : bits(first));
}
INLINE vec add_product(vec sum, vec a, vec b, bool numbers) {
  return numbers ? (vec)_mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b) : sum + a * b;
}
#else
typedef float number;
enum { PAIR = 1 };
INLINE vec load(const number *from) { return AT(from); }
INLINE void store(number *to, vec x) { AT(to) = x; }
INLINE vec words(const number *first, const number *second) { return AT(first); }
INLINE vec add_product(vec sum, vec a, vec b, bool numbers) { return sum + a * b; }
#endif

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long parts(long whole, long part) { return (whole + part - 1) / part; }
INLINE vec pick(ints where, vec a, vec b) { return (vec)((where & (ints)a) | (~where & (ints)b)); }

INLINE float total(vec x) {
  float sum = 0;
  UNROLLED for (int lane = 0; lane < LANES; lane++) sum += x[lane];
  return sum;
}

// To 2e-7 of the true value. It is 0 below -60, so that no later product is subnormal. NaN stays.
INLINE vec exponential(vec x) {
  vec within = pick(x > 80.0f, splat(80), x);
  vec shifted = within * (float)M_LOG2E + 0x1.8p23f;  // whose last bits are then a whole number
  vec twos = shifted - 0x1.8p23f;
  vec rest = within - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  vec series = splat(1);
  UNROLLED for (int order = 6; order; order--) series = 1.0f + series * (rest * (1.0f / order));
  return pick(x < -60.0f, splat(0), series * (vec)(((ints)shifted + 127) << 23));
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }

// Of a square block, whose rows after the first `count` are taken as zeros.
INLINE void transpose(word *to, long to_stride, const word *from, long from_stride, long count) {
  vec rows[LANES], mixed[LANES];
  ints zip;
  UNROLLED for (int n = 0; n < LANES; n++) {
    rows[n] = n < count ? AT(from + n * from_stride) : splat(0);
    zip[n] = n / 2 + n % 2 * LANES;
  }
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    UNROLLED for (int n = 0; n < LANES; n++)
      mixed[n] = __builtin_shuffle(rows[n / 2], rows[(n + LANES) / 2], zip + n % 2 * LANES / 2);
    UNROLLED for (int n = 0; n < LANES; n++) rows[n] = mixed[n];
  }
  UNROLLED for (int n = 0; n < LANES; n++) AT(to + n * to_stride) = rows[n];
}

// Tasks in a row for each thread, so that its data stay in its cache. Cores differ in speed from
// moment to moment, so a thread that is done helps the others.
typedef struct __attribute__((aligned(LINE))) {
  long next, end;
} Share;

INLINE void deal(Share *shares, long tasks, int threads) {
  for (int n = 0; n < threads; n++)
    shares[n] = (Share){tasks * n / threads, tasks * (n + 1) / threads};
}

// Or -1, if none is left.
INLINE long next_task(Share *shares, int threads) {
  for (int n = 0; n < threads; n++) {
    Share *share = shares + (omp_get_thread_num() + n) % threads;
    long task = __atomic_fetch_add(&share->next, 1, __ATOMIC_RELAXED);
    if (task < share->end) return task;
  }
  return -1;
}

typedef vec Block[ROWS][VECTORS];

// left[row × row_stride + step × step_stride] and right[step × right_stride + column], in words.
typedef struct {
  const word *left, *right;
  long row_stride, step_stride, right_stride, steps;
  const char *ahead;  // memory to fetch meanwhile, `pace` bytes in each step
  long pace;
} Factors;

// Each sum is taken step by step, so its bits do not depend on the block that it is in.
INLINE void add_block(Block sums, Factors of, long rows, int vectors, bool numbers) {
  const word *left[ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) left[r] = of.left + least(r, rows - 1) * of.row_stride;
  for (long step = 0; step < of.steps; step++) {
    vec right[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++)
      right[v] = AT(of.right + step * of.right_stride + v * LANES);
    if (of.ahead) __builtin_prefetch(of.ahead + step * of.pace, 0, 2);
    UNROLLED for (int r = 0; r < ROWS; r++) {
      vec each = splat(left[r][step * of.step_stride]);
      UNROLLED for (int v = 0; v < vectors; v++)
        sums[r][v] = add_product(sums[r][v], each, right[v], numbers);
    }
  }
}

// Calls a function with the number of vectors in so many columns as a constant, for its unrolling.
#define BY_VECTORS(columns, function, ...)                         \
  do {                                                             \
    if ((columns) >= PANEL) function(VECTORS, __VA_ARGS__);        \
    else if ((columns) == LANES) function(1, __VA_ARGS__);         \
    else if ((columns) == 2 * LANES) function(2, __VA_ARGS__);     \
    else function(VECTORS - 1, __VA_ARGS__);                       \
  } while (0)

INLINE void multiply_panel(int vectors, float *to, long stride, Factors of, long rows, bool add,
                           bool numbers) {
  for (; rows > 0; rows -= ROWS, to += ROWS * stride, of.left += ROWS * of.row_stride) {
    Block sums = {};
    add_block(sums, of, rows, vectors, numbers);
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < vectors; v++) {
      float *place = to + r * stride + v * LANES;
      if (r < rows) AT(place) = add ? AT(place) + sums[r][v] : sums[r][v];
    }
  }
}

// A product whose factors fit in the cache.
INLINE void multiply(float *to, long stride, Factors of, long rows, long columns, bool add,
                     bool numbers) {
  for (; columns > 0; columns -= PANEL, to += PANEL, of.right += PANEL)
    BY_VECTORS(columns, multiply_panel, to, stride, of, rows, add, numbers);
}
