// Linear layers. An adapter's product joins the frozen one's sums while they are in registers.

#include "vectors.h"

// A matrix lies in panels of columns, each [steps, PANEL] in words. The last may be narrower.
typedef struct {
  const word *frozen, *down, *up;  // inputs to outputs, inputs to rank, and rank to outputs
  const float *bias;
  long inputs, outputs, rank;
} Layer;

enum { NUMBERS, FLOATS, GELU };  // what is written
enum { CACHED_BYTES = 1 << 18 };  // of inputs, that stay in the cache while all panels pass
enum { LEAST_BAND = 48 };  // rows; with fewer, a panel takes longer to fetch than to use

// From weights [outputs, inputs], or their transpose if `turned`, in float32.
int lay_out(word *to, const float *from, long outputs, long inputs, long turned, float scale,
            int threads) {
  long steps = inputs / PAIR;
#pragma omp parallel for collapse(2) num_threads(outputs * inputs > 1 << 16 ? threads : 1)
  for (long column = 0; column < outputs; column += LANES)
    for (long input = 0; input < inputs; input += LANES) {
      long panel = column / PANEL * PANEL, width = least(PANEL, outputs - panel);
      float block[LANES][LANES];
      const float *rows = turned ? from + input * outputs + column : block[0];
      if (!turned) transpose(block[0], LANES, from + column * inputs + input, inputs, LANES);
      for (long n = 0; n < LANES; n += PAIR) {
        number rounded[PAIR][LANES];
        for (int p = 0; p < PAIR; p++)
          store(rounded[p], scale * AT(rows + (n + p) * (turned ? outputs : LANES)));
        AT(to + panel * steps + (input + n) / PAIR * width + column - panel) =
            words(rounded[0], rounded[PAIR - 1]);
      }
    }
  return DONE;
}

typedef struct {
  Layer layer;
  const number *inputs, *narrow;
  const float *addend;
  void *outputs;
  long input_stride, output_stride, kind;
} Product;

INLINE vec gelu(vec x) { return x * sigmoid(x * (1.5957691216f + 0.0713548163f * x * x)); }

INLINE void write_panel(int vectors, const Product *p, long row, long end, long column) {
  const Layer *layer = &p->layer;
  long width = vectors * LANES, steps = layer->inputs / PAIR, ranks = layer->rank / PAIR;
  long size = p->kind == FLOATS ? sizeof(float) : sizeof(number);
  const word *panel = layer->frozen + column * steps;
  // The next panel comes from main memory while this one is used.
  long pace = least(LINE, parts(width * sizeof(word), parts(end - row, ROWS)));
  const char *ahead = (const char *)(panel + width * steps);
  for (; row < end; row += ROWS, ahead += pace * steps) {
    for (long r = row; r < least(row + ROWS, end); r++) {
      long at = r * p->output_stride + column;
      for (long byte = 0; byte < width * size; byte += LINE) {
        __builtin_prefetch((char *)p->outputs + at * size + byte, 1, 2);
        if (p->addend) __builtin_prefetch((char *)(p->addend + at) + byte, 0, 2);
      }
    }
    Block sums = {};
    const word *inputs = (const word *)(p->inputs + row * p->input_stride);
    Factors frozen = {inputs, panel, p->input_stride / PAIR, 1, width, steps, ahead, pace};
    add_block(sums, frozen, end - row, vectors, true);
    if (ranks) {
      const word *narrow = (const word *)p->narrow + row * ranks;
      Factors adapter = {narrow, layer->up + column * ranks, ranks, 1, width, ranks};
      add_block(sums, adapter, end - row, vectors, true);
    }
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < vectors; v++) {
      if (row + r >= end) continue;
      long at = (row + r) * p->output_stride + column + v * LANES;
      vec sum = sums[r][v];
      if (layer->bias) sum += AT(layer->bias + column + v * LANES);
      if (p->addend) sum += AT(p->addend + at);
      if (p->kind == FLOATS) AT((float *)p->outputs + at) = sum;
      else store((number *)p->outputs + at, p->kind == GELU ? gelu(sum) : sum);
    }
  }
}

static void write_columns(const Product *p, long row, long end, long column) {
  BY_VECTORS(p->layer.outputs - column, write_panel, p, row, end, column);
}

// Also fills `narrow` [count, rank]. `addend` may be null, and has the stride of the outputs.
//
// A task is one panel for one band of rows. With many rows a thread so keeps to its own, and with
// few to its own columns. Threads that share a band each write its narrow rows, with equal bits.
int linear(const Layer *layer, const number *inputs, long input_stride, long count, number *narrow,
           const float *addend, void *outputs, long output_stride, long kind, int threads) {
  Layer down = {.frozen = layer->down, .inputs = layer->inputs, .outputs = layer->rank};
  Product first = {down, inputs, NULL, NULL, narrow, input_stride, layer->rank, NUMBERS};
  Product second = {*layer, inputs, narrow, addend, outputs, input_stride, output_stride, kind};
  long each = parts(count * layer->inputs * sizeof(number), CACHED_BYTES * threads);
  long bands = least(each * threads, count / LEAST_BAND);
  long height = ROWS * parts(count, ROWS * (bands ? bands : 1));
  long panels = parts(layer->outputs, PANEL);
  Share shares[threads];
  deal(shares, parts(count, height) * panels, threads);
#pragma omp parallel num_threads(threads)
  for (long task, ready = -1; (task = next_task(shares, threads)) >= 0;) {
    long row = task / panels * height, end = least(row + height, count);
    for (long column = 0; ready != row && column < layer->rank; column += PANEL)
      write_columns(&first, row, end, column);
    ready = row;
    write_columns(&second, row, end, task % panels * PANEL);
  }
  return DONE;
}

enum { STEPS = 32 };  // of an adapter's gradient, at once

// Words [STEPS, width] of the next rows, of which `count` are left.
INLINE void take(word *to, const number *from, long stride, long count, long width) {
  for (long row = 0; row < least(count, STEPS * PAIR); row += PAIR, from += PAIR * stride)
    for (long column = 0; column < width; column += LANES, to += LANES) {
      AT(to) = words(from + column, row + 1 < count ? from + stride + column : NULL);
      for (int p = 0; p < PAIR; p++)
        __builtin_prefetch(from + (STEPS * PAIR + p) * stride + column, 0, 2);
    }
}

// narrowᵀ · wide, as [rank, width] or as `panels` that are each [rank, PANEL]. All threads call it,
// and each gets the same columns every time.
static void outer(float *to, bool panels, const number *narrow, long rank, const number *wide,
                  long stride, long width, long count) {
  for (long row = 0; row < count; row += STEPS * PAIR) {
    word left[STEPS * rank], right[STEPS * PANEL] __attribute__((aligned(LINE)));
    long steps = least(STEPS, parts(count - row, PAIR));
    take(left, narrow + row * rank, rank, count - row, rank);
#pragma omp for schedule(static) nowait
    for (long column = 0; column < width; column += PANEL) {
      long columns = least(PANEL, width - column);
      take(right, wide + row * stride + column, stride, count - row, columns);
      Factors factors = {left, right, 1, rank, columns, steps};
      multiply(to + column * (panels ? rank : 1), panels ? columns : width, factors, rank, columns,
               row > 0, true);
    }
  }
}

// Writes the gradients of an adapter's matrices, [rank, inputs] and [outputs, rank].
int adapter_backward(const Layer *layer, float *to_down, float *to_up, float scale,
                     const number *inputs, long input_stride, const number *narrow,
                     const number *to_narrow, const number *to_outputs, long output_stride,
                     long count, int threads) {
  long rank = layer->rank, width = layer->outputs;
#pragma omp parallel num_threads(threads)
  {
    outer(to_up, true, narrow, rank, to_outputs, output_stride, width, count);
#pragma omp for schedule(static) nowait
    for (long column = 0; column < width; column += PANEL) {
      long columns = least(PANEL, width - column);
      float *panel = to_up + column * rank, scaled[rank * PANEL];
      for (long n = 0; n < rank * columns; n += LANES) AT(scaled + n) = scale * AT(panel + n);
      for (long r = 0; r < rank; r += LANES)
        for (long c = 0; c < columns; c += LANES)
          transpose(panel + c * rank + r, rank, scaled + r * columns + c, columns, LANES);
    }
    outer(to_down, false, to_narrow, rank, inputs, input_stride, layer->inputs, count);
  }
  return DONE;
}
