// im2col, col2im and maximum pooling, with one thread for each output or pixel.
// Macros: REAL; the image HEIGHT x WIDTH; the window R x S; STEP_*, PAD_*; the output P x Q.

typedef long long Index;

#define THREAD (blockIdx.x * (Index)blockDim.x + threadIdx.x)

// Row (c, r, s) of image n starts at cols[n * image_step + row * row_step].
extern "C" __global__ void im2col(
    const REAL* __restrict__ x, REAL* __restrict__ cols,
    Index planes, Index channels, Index image_step, Index row_step) {
  const Index plane = THREAD / (P * Q);
  const int place = THREAD % (P * Q), top = place / Q * STEP_H - PAD_H, left = place % Q * STEP_W - PAD_W;
  if (plane >= planes) return;
  x += plane * HEIGHT * WIDTH;
  cols += plane / channels * image_step + plane % channels * R * S * row_step + place;
  for (int r = 0; r < R; r++)
    for (int s = 0; s < S; s++) {
      const int h = top + r, v = left + s;
      cols[(r * S + s) * row_step] = 0 <= h && h < HEIGHT && 0 <= v && v < WIDTH ? x[h * WIDTH + v] : 0;
    }
}

// Each pixel fetches its own copies, so no two threads write to one place.
extern "C" __global__ void col2im(
    REAL* __restrict__ x, const REAL* __restrict__ cols,
    Index planes, Index channels, Index image_step, Index row_step) {
  if (THREAD >= planes * HEIGHT * WIDTH) return;
  const Index plane = THREAD / (HEIGHT * WIDTH);
  const int place = THREAD % (HEIGHT * WIDTH), h = place / WIDTH + PAD_H, v = place % WIDTH + PAD_W;
  cols += plane / channels * image_step + plane % channels * R * S * row_step;
  REAL total = 0;
  for (int r = 0; r < R; r++)
    for (int s = 0; s < S; s++) {
      const int p = (h - r) / STEP_H, q = (v - s) / STEP_W;
      if (r <= h && s <= v && p < P && q < Q && p * STEP_H + r == h && q * STEP_W + s == v)
        total += cols[(r * S + s) * row_step + p * Q + q];
    }
  x[THREAD] = total;
}

// Write the maxima to `small` and their places to `positions`; or add `small` into `dx`.
extern "C" __global__ void find_maxima(const REAL* x, Index planes, Index* positions, REAL* small, REAL* dx) {
  const Index plane = THREAD / (P * Q);
  const int place = THREAD % (P * Q), top = place / Q * STEP_H - PAD_H, left = place % Q * STEP_W - PAD_W;
  if (plane >= planes) return;
  Index best = (plane * HEIGHT + max(top, 0)) * WIDTH + max(left, 0);
  REAL largest = x[best];
  for (int h = max(top, 0); h < min(top + R, HEIGHT); h++)
    for (int v = max(left, 0); v < min(left + S, WIDTH); v++) {
      const Index at = (plane * HEIGHT + h) * WIDTH + v;
      if (!(x[at] <= largest) && largest == largest) best = at, largest = x[at];
    }
  if (dx) atomicAdd(dx + best, small[THREAD]);
  else small[THREAD] = largest;
  if (positions) positions[THREAD] = best;
}
