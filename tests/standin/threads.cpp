// Enough of CUDA to run a kernel on one core. Each thread of a block is a coroutine, and a barrier hands over
// to the next.

#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;
__align__(16) char memory[1 << 18];

static jmp_buf scheduler, coroutines[1024];
static bool is_started[1024], is_done[1024];
static void (*body)();
static void** arguments;

static void __syncthreads() {
  if (!_setjmp(coroutines[threadIdx.x])) _longjmp(scheduler, 1);
}

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> void atomicAdd(T* place, T value) { *place += value; }

template <class T> T __shfl_xor_sync(unsigned mask, T value, int other) {
  static T offered[1024];
  if (!(mask >> threadIdx.x % 32 & 1) || !(mask >> (threadIdx.x ^ other) % 32 & 1)) abort();
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ other];
  __syncthreads();
  return value;
}

static void serve() {
  for (;;) body(), is_done[threadIdx.x] = true, __syncthreads();
}

static void resume() {
  if (_setjmp(scheduler)) return;
  if (is_started[threadIdx.x]) _longjmp(coroutines[threadIdx.x], 1);
  is_started[threadIdx.x] = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size = 1 << 15);
  makecontext(&context, serve, 0);
  setcontext(&context);
}

static void run_block(bool has_barriers) {
  for (unsigned t = 0; t < blockDim.x; t++) is_done[t] = false;
  for (bool is_busy = true; is_busy;)
    for (is_busy = false, threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
      if (!has_barriers) body();
      else if (!is_done[threadIdx.x]) resume(), is_busy = true;
}

template <class... Types> struct Call {
  Call(void (*kernel)(Types...), Types... values) { kernel(values...); }
};
template <class... Types> void call(void (*kernel)(Types...)) {
  int next = 0;
  Call<Types...>{kernel, *(Types*)arguments[next++]...};  // Braces fix the order.
}
template <class... Types> int arity(void (*)(Types...)) { return sizeof...(Types); }

#define LAUNCHER(kernel) \
  extern "C" int launch_##kernel(int across, int down, int threads, int has_barriers, int count, void** given) { \
    gridDim.x = across, gridDim.y = down, blockDim.x = threads, arguments = given, body = [] { call(kernel); }; \
    for (blockIdx.y = 0; blockIdx.y < down && count == arity(kernel); blockIdx.y++) \
      for (blockIdx.x = 0; blockIdx.x < across; blockIdx.x++) run_block(has_barriers); \
    return arity(kernel); \
  }

