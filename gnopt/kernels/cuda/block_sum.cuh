// The sum of a value over a block's 256 threads, in a fixed order. Every thread must call it, and gets the sum.

__shared__ double block_terms[256];
__shared__ double block_subtotals[16];

__device__ double block_sum(double value) {
  block_terms[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < 16) {
    double subtotal = 0;
    for (int i = threadIdx.x; i < 256; i += 16) subtotal += block_terms[i];
    block_subtotals[threadIdx.x] = subtotal;
  }
  __syncthreads();
  // A next call writes the subtotals only after its first barrier, by when every thread has read these.
  double total = 0;
  for (int i = 0; i < 16; i++) total += block_subtotals[i];
  return total;
}
