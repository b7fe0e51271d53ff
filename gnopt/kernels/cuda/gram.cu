// Gather Jacobian columns from their factors, and take their inner products, for many blocks at once.
//
// A slot is up to WIDE columns of one unit, which share that unit's DEPTH rows of sensitivities. A block of
// threads takes SIDE x SIDE pairs of slots over a share of the samples, RUN samples at a time, and a thread
// takes EACH x EACH pairs. Rows are copied COPY samples at a time. Macros: REAL and those in capitals, but SIDE.

typedef long long Index;

constexpr int THREADS = 256, SIDE = 16 * EACH, ROWS = DEPTH + WIDE, LANES = 16 / sizeof(REAL);
constexpr int PITCH = ROWS * RUN + LANES;  // An odd number of vectors, so that slots lie in different banks.

struct Slot { const REAL* sensitivities; Index stride; const REAL* inputs[WIDE]; Index places[WIDE]; };
struct Tile { Index left, right, offset, width, is_mirrored; };
struct __align__(16) Vector { REAL at[LANES]; };

#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

extern __shared__ __align__(16) char memory[];

// Start to copy COPY numbers, or zeros.
__device__ __forceinline__ void fetch(REAL* to, const REAL* from, bool is_inside) {
#if __CUDA_ARCH__ >= 800
  constexpr int BYTES = COPY * sizeof(REAL);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"((unsigned)__cvta_generic_to_shared(to)),
               "l"(from), "n"(BYTES), "r"(is_inside ? BYTES : 0));
#else
  FOR(k, COPY) to[k] = is_inside ? from[k] : 0;
#endif
}

__device__ __forceinline__ void finish_fetching() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// Share blockIdx.y of the samples goes to out[blockIdx.y * entries:], so that the sum has a fixed order.
extern "C" __global__ void __launch_bounds__(THREADS, 1) inner_products(
    const Slot* __restrict__ slots, const Tile* __restrict__ tiles, Index samples, Index entries, REAL* out) {
  const Tile tile = tiles[blockIdx.x];
  REAL* stages = (REAL*)memory;
  const REAL** rows = (const REAL**)(stages + 4 * SIDE * PITCH);
  for (int row = threadIdx.x; row < 2 * SIDE * ROWS; row += THREADS) {
    const int number = row / ROWS, c = row % ROWS;
    const Slot* slot = slots + (number < SIDE ? tile.left + number : tile.right + number - SIDE);
    rows[row] = c < DEPTH ? slot->sensitivities + c * slot->stride : slot->inputs[c - DEPTH];
  }
  __syncthreads();

  auto fetch_run = [&](Index run) {
    constexpr int PIECES = RUN / COPY;
    const int k = threadIdx.x % PIECES * COPY;
    const bool is_inside = run * RUN + k < samples;
    const Index n = is_inside ? run * RUN + k : 0;
    REAL* stage = stages + run % 2 * 2 * SIDE * PITCH + k;
#pragma unroll 4
    for (unsigned row = threadIdx.x / PIECES; row < 2 * SIDE * ROWS; row += THREADS / PIECES)
      fetch(stage + row * RUN + row / ROWS * LANES, rows[row] + n, is_inside);
  };

  // Neighbouring threads share a slot on one side or the other, which lets their loads merge.
  const int t = threadIdx.x, x = (t & 1) | (t >> 1 & 6) | (t >> 2 & 8), y = (t >> 1 & 1) | (t >> 3 & 2) | (t >> 4 & 12);
  const Index runs = (samples + RUN - 1) / RUN;
  const Index first = runs * blockIdx.y / gridDim.y, stop = runs * (blockIdx.y + 1) / gridDim.y;
  REAL sums[EACH][EACH][WIDE][WIDE] = {};
  fetch_run(first);
  for (Index run = first; run < stop; run++) {
    finish_fetching();
    if (run + 1 < stop) fetch_run(run + 1);
#pragma unroll 1
    for (int k = 0; k < RUN; k += LANES) {
      const REAL* stage = stages + run % 2 * 2 * SIDE * PITCH + k;
      auto left = [&](int i, int row) { return *(const Vector*)(stage + (y + 16 * i) * PITCH + row * RUN); };
      auto right = [&](int j, int row) { return *(const Vector*)(stage + (SIDE + x + 16 * j) * PITCH + row * RUN); };
      Vector couplings[EACH][EACH] = {};
      FOR(c, DEPTH) {
        Vector g[EACH], h[EACH];
        FOR(i, EACH) g[i] = left(i, c), h[i] = right(i, c);
        FOR(i, EACH) FOR(j, EACH) FOR(n, LANES) couplings[i][j].at[n] += g[i].at[n] * h[j].at[n];
      }
      Vector a[EACH][WIDE];
      FOR(i, EACH) FOR(p, WIDE) a[i][p] = left(i, DEPTH + p);
      FOR(j, EACH) FOR(q, WIDE) {
        const Vector b = right(j, DEPTH + q);
        FOR(n, LANES) FOR(i, EACH) {
          const REAL weighted = b.at[n] * couplings[i][j].at[n];
          FOR(p, WIDE) sums[i][j][p][q] += a[i][p].at[n] * weighted;
        }
      }
    }
  }

  out += blockIdx.y * entries + tile.offset;
  const bool is_on_diagonal = tile.is_mirrored && tile.left == tile.right;
  FOR(i, EACH) FOR(p, WIDE) FOR(j, EACH) FOR(q, WIDE) {
    const Index row = slots[tile.left + y + 16 * i].places[p], col = slots[tile.right + x + 16 * j].places[q];
    if (row < 0 || col < 0 || (is_on_diagonal && col < row)) continue;
    out[row * tile.width + col] = sums[i][j][p][q];
    if (tile.is_mirrored) out[col * tile.width + row] = sums[i][j][p][q];
  }
}
