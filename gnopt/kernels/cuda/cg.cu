// One iteration of conjugate gradients in four kernels, whose scalars stay on the device. solvers/cg.py has the formulas.
//
// Vectors are shaped (columns, order). The grid runs over at most 256 shares of a vector, and then over the columns.
// A block leaves its share of an inner product in `terms`, shaped (columns, 4, shares), and each block of the next
// kernel adds up the shares for itself. So no kernel waits for its own blocks, and the order of a sum is fixed.
//
// A column's *record* of a step has the five numbers below, and then the shares of r'r after the step.
//
// Macros:
//   REAL             float or double, for the direction d and its product Kd. Sums, x and r are double
//   PRECONDITIONED   float or double, for z

#include "block_sum.cuh"

typedef long long Index;

enum { ENERGY, CURVATURE, SQUARES, IMAGE_SQUARES, LENGTH, RESIDUAL_SQUARES };  // r'z, d'Md, d'd, |Md|^2, alpha

#define FOR_OWN(i) for (Index i = blockIdx.x * (Index)blockDim.x + threadIdx.x; i < order; i += gridDim.x * (Index)blockDim.x)
#define TERMS(kind) (terms + (blockIdx.y * 4 + kind) * gridDim.x)
#define OWN_RECORD(records) (records + blockIdx.y * (RESIDUAL_SQUARES + gridDim.x))

__device__ void leave_share(double* shares, double own) {
  const double share = block_sum(own);
  if (threadIdx.x == 0) shares[blockIdx.x] = share;
}

__device__ double total(const double* shares) {
  return block_sum(threadIdx.x < gridDim.x ? shares[threadIdx.x] : 0);
}

extern "C" __global__ void measure_energy(
    const double* __restrict__ r, const PRECONDITIONED* __restrict__ z, Index order, double* __restrict__ terms) {
  const Index first = blockIdx.y * order;
  double energy = 0;
  FOR_OWN(i) energy += r[first + i] * z[first + i];
  leave_share(TERMS(ENERGY), energy);
}

// d = z + beta d, or z if there is no `previous` record. A column that has ended, because its previous step had no
// length or left |r| within `target`, gets d = 0 and so stays where it is. A negative target ends none.
extern "C" __global__ void choose_direction(
    const PRECONDITIONED* __restrict__ z, REAL* __restrict__ d, Index order, const double* __restrict__ terms,
    const double* __restrict__ previous, double target) {
  const Index first = blockIdx.y * order;
  if (!previous) {
    FOR_OWN(i) d[first + i] = z[first + i];
    return;
  }
  const double* record = OWN_RECORD(previous);
  const double beta = total(TERMS(ENERGY)) / record[ENERGY];
  const double residual_squares = total(record + RESIDUAL_SQUARES);
  const bool goes_on = target < 0 || (record[LENGTH] > 0 && residual_squares > target * target);
  FOR_OWN(i) d[first + i] = goes_on ? z[first + i] + beta * d[first + i] : 0;
}

extern "C" __global__ void measure_curvature(
    const REAL* __restrict__ d, const REAL* __restrict__ Kd, double damping, Index order, double* __restrict__ terms) {
  const Index first = blockIdx.y * order;
  double curvature = 0, squares = 0, image_squares = 0;
  FOR_OWN(i) {
    const double direction = d[first + i];
    const double image = Kd[first + i] + damping * direction;
    curvature += direction * image;
    squares += direction * direction;
    image_squares += image * image;
  }
  leave_share(TERMS(CURVATURE), curvature);
  leave_share(TERMS(SQUARES), squares);
  leave_share(TERMS(IMAGE_SQUARES), image_squares);
}

// x += alpha d and r -= alpha Md, where x has the given steps between its rows and between its `columns`. There is no
// step if d'Md / d'd is under `least_share` of |M|, which is at least `norm_estimate` and at least |Md| / |d|.
extern "C" __global__ void take_step(
    const REAL* __restrict__ d, const REAL* __restrict__ Kd, double damping, Index order,
    const double* __restrict__ terms, double least_share, double norm_estimate, double* __restrict__ r,
    double* __restrict__ x, Index row_step, Index column_step, const Index* __restrict__ columns,
    double* __restrict__ records) {
  double sums[LENGTH];
  for (int kind = 0; kind < LENGTH; kind++) sums[kind] = total(TERMS(kind));
  const double relative = sums[CURVATURE] / sums[SQUARES] / least_share;  // NaN fails each comparison.
  const bool is_curved = relative > norm_estimate && relative * relative > sums[IMAGE_SQUARES] / sums[SQUARES];
  const double length = is_curved && sums[ENERGY] > 0 ? sums[ENERGY] / sums[CURVATURE] : 0;

  const Index first = blockIdx.y * order;
  x += columns[blockIdx.y] * column_step;
  double residual_squares = 0;
  FOR_OWN(i) {
    double residual = r[first + i];
    if (length > 0) {
      const double direction = d[first + i];
      x[i * row_step] += length * direction;
      residual -= length * (Kd[first + i] + damping * direction);
      r[first + i] = residual;
    }
    residual_squares += residual * residual;
  }

  double* record = OWN_RECORD(records);
  leave_share(record + RESIDUAL_SQUARES, residual_squares);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    for (int kind = 0; kind < LENGTH; kind++) record[kind] = sums[kind];
    record[LENGTH] = length;
  }
}
