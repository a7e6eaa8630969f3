// What is done to each token's row alone: norms, and the gate of an MLP.

#include "vectors.h"

#define EACH_VECTOR for (long at = row * width, n = 0; n < width; at += LANES, n += LANES)

// RMSNorm, or LayerNorm if there is a bias.
int norm(number *to, const float *stream, const float *gain, const float *bias, float epsilon,
         long count, long width, int threads) {
#pragma omp parallel for num_threads(threads)
  for (long row = 0; row < count; row++) {
    vec sum = {}, squares = {};
    if (bias) EACH_VECTOR sum += AT(stream + at);
    float mean = total(sum) / width;
    EACH_VECTOR squares += (AT(stream + at) - mean) * (AT(stream + at) - mean);
    float factor = 1 / sqrtf(total(squares) / width + epsilon);
    EACH_VECTOR {
      vec normal = (AT(stream + at) - mean) * factor * AT(gain + n);
      store(to + at, bias ? normal + AT(bias + n) : normal);
    }
  }
  return DONE;
}

// Adds to `gradient` what passes back through an RMSNorm, and copies the sum to `rounded`.
int norm_backward(float *gradient, number *rounded, const float *to_normal, const float *stream,
                  const float *gain, float epsilon, long count, long width, int threads) {
#pragma omp parallel for num_threads(threads)
  for (long row = 0; row < count; row++) {
    vec squares = {}, products = {};
    EACH_VECTOR {
      squares += AT(stream + at) * AT(stream + at);
      products += AT(stream + at) * AT(to_normal + at) * AT(gain + n);
    }
    float factor = 1 / sqrtf(total(squares) / width + epsilon);
    float along = total(products) / width * factor * factor;
    EACH_VECTOR {
      AT(gradient + at) += (AT(to_normal + at) * AT(gain + n) - AT(stream + at) * along) * factor;
      store(rounded + at, AT(gradient + at));
    }
  }
  return DONE;
}

// silu(gate) × up
int gated(number *to, const number *gate, const number *up, long count, long width, int threads) {
#pragma omp parallel for num_threads(threads)
  for (long row = 0; row < count; row++) EACH_VECTOR {
    vec x = load(gate + at);
    store(to + at, x * sigmoid(x) * load(up + at));
  }
  return DONE;
}

// Puts their gradients in the places of `gate` and `up`.
int gated_backward(const number *gradient, number *gate, number *up, long count, long width,
                   int threads) {
#pragma omp parallel for num_threads(threads)
  for (long row = 0; row < count; row++) EACH_VECTOR {
    vec x = load(gate + at), open = sigmoid(x), through = load(gradient + at) * open;
    store(gate + at, through * load(up + at) * (1.0f + x * (1.0f - open)));
    store(up + at, through * x);
  }
  return DONE;
}
