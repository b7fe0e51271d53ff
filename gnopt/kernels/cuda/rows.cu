// The steps of B v and B'u that lie between cuBLAS's, for all layers at once. rows.py has the formulas.
//
// Macros:
//   REAL   float or double, for B. The vectors in the space of the parameters are double

typedef long long Index;

struct Layer {
  const REAL* outputs;  // Shaped (rows, units).
  Index units;
  Index start;  // Where its (samples, units) array starts in `by_sample`.
};

#define THREAD (blockIdx.x * (Index)blockDim.x + threadIdx.x)

// Lay v out as the layers' grids, one after another.
extern "C" __global__ void to_grids(
    const double* __restrict__ v, const Index* __restrict__ places, Index count, REAL* __restrict__ grids) {
  if (THREAD < count) grids[THREAD] = v[places[THREAD]];
}

// result[row] = the sum over layers and units of outputs[row, unit] * by_sample[its sample, unit]. A warp takes one row.
extern "C" __global__ void sum_over_units(
    const Layer* __restrict__ layers, Index layer_count, const REAL* __restrict__ by_sample,
    const Index* __restrict__ samples, Index rows, REAL* __restrict__ result) {
  const Index row = THREAD / 32;
  const int lane = THREAD % 32;
  if (row >= rows) return;
  REAL total = 0;
  for (Index number = 0; number < layer_count; number++) {
    const Layer layer = layers[number];
    const REAL* outputs = layer.outputs + row * layer.units;
    const REAL* images = by_sample + layer.start + samples[row] * layer.units;
    for (Index unit = lane; unit < layer.units; unit += 32) total += outputs[unit] * images[unit];
  }
  for (int distance = 16; distance > 0; distance /= 2) total += __shfl_xor_sync(0xffffffff, total, distance);
  if (lane == 0) result[row] = total;
}

// by_sample[sample, unit] = the sum over the sample's rows of u[row] * outputs[row, unit]. A warp takes one sample.
extern "C" __global__ void sum_over_rows(
    const Layer* __restrict__ layers, Index layer_count, const REAL* __restrict__ u,
    const Index* __restrict__ first_rows, Index sample_count, REAL* __restrict__ by_sample) {
  const Index sample = THREAD / 32;
  if (sample >= sample_count) return;
  for (Index number = 0; number < layer_count; number++) {
    const Layer layer = layers[number];
    for (Index unit = THREAD % 32; unit < layer.units; unit += 32) {
      REAL total = 0;
      for (Index row = first_rows[sample]; row < first_rows[sample + 1]; row++)
        total += u[row] * layer.outputs[row * layer.units + unit];
      by_sample[layer.start + sample * layer.units + unit] = total;
    }
  }
}

// result = (v - the vector that the grids hold) / divisor.
extern "C" __global__ void subtract_grids(
    const double* __restrict__ v, const REAL* __restrict__ grids, const Index* __restrict__ places, Index count,
    double divisor, double* __restrict__ result) {
  if (THREAD < count) result[places[THREAD]] = (v[places[THREAD]] - grids[THREAD]) / divisor;
}
