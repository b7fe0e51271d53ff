// The loop under the fused sparse products. A team of LANES threads takes SPAN consecutive cells,
// and shares the RANK columns of the factors. Macros: those three, REAL, INDEX and RESULT.

enum { VALUES, SQUARES, RIGHT, LEFT };
constexpr int EACH = RANK / LANES + (RANK % LANES || !RANK);

#define FOR_OWN_COLUMNS _Pragma("unroll") for (int e = 0, k = lane; e < EACH; e++, k += LANES) if (k < RANK)

// `out` has T's entries, or is zero and receives TV or T'U. `totals` has a sum for each team.
// A column that is out of range sets `unsound`.
extern "C" __global__ void sweep(
    const INDEX* __restrict__ indptr, const INDEX* __restrict__ indices,
    long long height, long long width, long long cells,
    const REAL* __restrict__ U, const REAL* __restrict__ V,
    const REAL* __restrict__ weights, const REAL* __restrict__ targets, long long divides, double shift,
    REAL* __restrict__ out, double* __restrict__ totals, int* unsound) {
  const long long team = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / LANES;
  const long long stop = min(cells, (team + 1) * SPAN);
  const int lane = threadIdx.x % LANES;
  const unsigned mates = 0xffffffffu >> (32 - LANES) << (threadIdx.x % 32 - lane);
  long long cell = team * SPAN, i = 0;
  if (cell >= cells) return;
  for (long long last = height - 1; i < last;) {
    const long long middle = (i + last) / 2;
    if (indptr[middle + 1] <= cell) i = middle + 1;
    else last = middle;
  }
  double total = 0;
  for (; cell < stop; i++) {
    const long long end = min(stop, (long long)indptr[i + 1]);
    if (end <= cell) continue;
    REAL u[EACH], v[EACH], sums[EACH];
    FOR_OWN_COLUMNS u[e] = U[i * RANK + k], sums[e] = 0;
    for (; cell < end; cell++) {
      const long long j = indices[cell];
      if (j < 0 || j >= width) {
        *unsound = 1;
        return;
      }
      REAL p = 0;
      FOR_OWN_COLUMNS v[e] = V[j * RANK + k], p += u[e] * v[e];
      for (int other = LANES / 2; other; other /= 2) p += __shfl_xor_sync(mates, p, other);
      if (targets) p -= targets[cell];
      const REAL t = !weights ? p : divides ? REAL(weights[cell] / (p + shift)) : weights[cell] * p;
      if (RESULT == VALUES && !lane) out[cell] = t;
      if (RESULT == SQUARES) total += t * p;
      if (RESULT == RIGHT) { FOR_OWN_COLUMNS sums[e] += t * v[e]; }
      if (RESULT == LEFT) { FOR_OWN_COLUMNS atomicAdd(out + j * RANK + k, t * u[e]); }
    }
    if (RESULT == RIGHT) { FOR_OWN_COLUMNS atomicAdd(out + i * RANK + k, sums[e]); }
  }
  if (RESULT == SQUARES && !lane) totals[team] = total;
}
