// The steps of a product with K that lie between cuBLAS's, for a chain of dense layers. chain.py has the formulas.
// Arrays are shaped (units, samples), with the samples adjacent.
//
// Macros:
//   REAL      float or double
//   OUTPUTS   the units of the last layer

#include "block_sum.cuh"

typedef long long Index;

// One entry of (first + second + bias) * slope. All but the first may be null.
__device__ __forceinline__ REAL tangent(
    const REAL* first, const REAL* __restrict__ second, const REAL* __restrict__ bias, const REAL* __restrict__ slope,
    Index unit, Index at) {
  REAL total = first[at];
  if (second) total += second[at];
  if (bias) total += bias[unit];
  return slope ? total * slope[at] : total;
}

// Overwrite `first` with the tangent. A thread takes one entry.
extern "C" __global__ void finish_tangent(
    REAL* first, const REAL* __restrict__ second, const REAL* __restrict__ bias, const REAL* __restrict__ slope,
    Index units, Index samples) {
  const Index at = blockIdx.x * (Index)blockDim.x + threadIdx.x;
  if (at < units * samples) first[at] = tangent(first, second, bias, slope, at / samples, at);
}

// Through the last layer, the loss's Hessian and back. A thread takes one sample, whose outputs stay in registers.
//
// The first four arguments give the tangent dx of the layer's inputs x. The Hessian is L'L, for L = diag(w)(I - 1p'),
// where p may be null, and w and p have the given steps between outputs and between samples. The outputs' cotangent
// goes to g, and that of the layer before overwrites `first`.
extern "C" __global__ void turn_around(
    REAL* first, const REAL* __restrict__ second, const REAL* __restrict__ bias, const REAL* __restrict__ slope,
    const REAL* __restrict__ x, const REAL* __restrict__ W, const REAL* __restrict__ dW, const REAL* __restrict__ db,
    const REAL* __restrict__ w, Index w_output_step, Index w_sample_step,
    const REAL* __restrict__ p, Index p_output_step, Index p_sample_step,
    REAL* __restrict__ g, Index features, Index samples) {
  const Index n = blockIdx.x * (Index)blockDim.x + threadIdx.x;
  if (n >= samples) return;

  REAL t[OUTPUTS];
#pragma unroll
  for (int o = 0; o < OUTPUTS; o++) t[o] = db ? db[o] : 0;
#pragma unroll 4
  for (Index f = 0; f < features; f++) {
    const REAL dx = tangent(first, second, bias, slope, f, f * samples + n);
    const REAL input = x[f * samples + n];
#pragma unroll
    for (int o = 0; o < OUTPUTS; o++) t[o] += W[o * features + f] * dx + dW[o * features + f] * input;
  }

  REAL probabilities[OUTPUTS];
  REAL mean = 0;
#pragma unroll
  for (int o = 0; o < OUTPUTS; o++) {
    probabilities[o] = p ? p[o * p_output_step + n * p_sample_step] : 0;
    mean += probabilities[o] * t[o];
  }
  REAL total = 0;
#pragma unroll
  for (int o = 0; o < OUTPUTS; o++) {
    const REAL weight = w[o * w_output_step + n * w_sample_step];
    t[o] = weight * (weight * (t[o] - mean));
    total += t[o];
  }
#pragma unroll
  for (int o = 0; o < OUTPUTS; o++) {
    t[o] -= probabilities[o] * total;
    g[o * samples + n] = t[o];
  }

#pragma unroll 4
  for (Index f = 0; f < features; f++) {
    REAL back = 0;
#pragma unroll
    for (int o = 0; o < OUTPUTS; o++) back += W[o * features + f] * t[o];
    first[f * samples + n] = slope ? back * slope[f * samples + n] : back;
  }
}

// result[places[u]] = the sum of row u of the cotangents, unless that place is -1. A block takes one row.
// If there is a `slope`, the first `sloped_rows` are multiplied by it beforehand, in place.
extern "C" __global__ void sum_for_biases(
    REAL* __restrict__ cotangents, const REAL* __restrict__ slope, Index sloped_rows,
    const Index* __restrict__ places, Index samples, REAL* __restrict__ result) {
  const Index first = blockIdx.x * samples;
  REAL own = 0;
  if (slope && blockIdx.x < sloped_rows) {
#pragma unroll 8
    for (Index at = first + threadIdx.x; at < first + samples; at += 256) own += cotangents[at] *= slope[at];
  } else {
#pragma unroll 8
    for (Index at = first + threadIdx.x; at < first + samples; at += 256) own += cotangents[at];
  }
  const double total = block_sum(own);
  if (threadIdx.x == 0 && places[blockIdx.x] >= 0) result[places[blockIdx.x]] = total;
}
