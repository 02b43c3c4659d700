// Enough of CUDA to run the kernels' own source on one CPU core.
//
// Every thread of a block is a fiber. A warp runs ahead until it meets a barrier, and warps and
// lanes take turns in a chosen order, so a missing barrier shows as a wrong result. Shared memory
// is poisoned before each block.

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

#define __global__
#define __device__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define __popc __builtin_popcount
#define __builtin_assume(...)

extern char __start_shared_memory[] __attribute__((visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((visibility("hidden")));

static struct { unsigned x; } threadIdx, blockIdx;

using __half = _Float16;

struct __nv_bfloat16 {
  unsigned short bits;
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    const unsigned wide = __builtin_bit_cast(unsigned, value);
    bits = isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

struct alignas(16) float4 { float x, y, z, w; };

static int min(int a, int b) { return a < b ? a : b; }

template <typename T>
static void atomicAdd(T* sum, T value) { *sum += value; }
static void atomicAdd(float4* s, float4 v) { *s = {s->x + v.x, s->y + v.y, s->z + v.z, s->w + v.w}; }

namespace shim {

enum State { kReady, kAtBallot, kAtBarrier, kDone };
constexpr int kMaxThreads = 1024, kStackBytes = 1 << 15;

static struct { jmp_buf at; State state; unsigned vote; bool started; } fibers[kMaxThreads];
static char stacks[kMaxThreads][kStackBytes];
static jmp_buf scheduler;
static void (*body)();
static void** arguments;

static void wait(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].at)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;;) body(), wait(kDone);
}

// ucontext makes a system call at every switch, so it only gives a fiber its stack.
__attribute__((noinline)) static void resume(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (std::exchange(fibers[thread].started, true)) _longjmp(fibers[thread].at, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Runs a warp to its next barrier or its end. Returns which, or kReady if its lanes disagree.
static State advance(const int* threads) {
  for (;;) {
    unsigned ballot = 0;
    for (int i = 0; i < 32; ++i) resume(threads[i]);
    const State state = fibers[threads[0]].state;
    for (int i = 0; i < 32; ++i) {
      if (fibers[threads[i]].state != state) return kReady;
      ballot |= (fibers[threads[i]].vote & 1) << threads[i] % 32;
    }
    if (state != kAtBallot) return state;
    for (int i = 0; i < 32; ++i) fibers[threads[i]].vote = ballot;
  }
}

static bool run_block(int threads, const int* order) {
  memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
  for (State state = kAtBarrier; state != kDone;) {
    state = advance(order);
    for (int first = 32; first < threads && state != kReady; first += 32) {
      if (advance(order + first) != state) state = kReady;
    }
    if (state == kReady) {
      memset(fibers, 0, sizeof fibers);
      return false;
    }
  }
  return true;
}

template <typename... Parameters, size_t... kIndices>
static void call(void (*kernel)(Parameters...), std::index_sequence<kIndices...>) {
  kernel(*static_cast<Parameters*>(arguments[kIndices])...);
}

template <typename... Parameters>
static void call(void (*kernel)(Parameters...)) {
  call(kernel, std::index_sequence_for<Parameters...>());
}

// Each parameter's numpy kind and size, ending in 0.
template <typename... P>
static const int* describe(void (*)(P...)) {
  static const int codes[] = {
      (std::is_pointer_v<P> ? 'u' : std::is_integral_v<P> ? 'i' : std::is_class_v<P> ? 'V' : 'f') +
          256 * int(sizeof(P))...,
      0};
  return codes;
}

}  // namespace shim

static void __syncthreads() { shim::wait(shim::kAtBarrier); }

static unsigned __ballot_sync(unsigned, bool vote) {
  shim::fibers[threadIdx.x].vote = vote;
  shim::wait(shim::kAtBallot);
  return shim::fibers[threadIdx.x].vote;
}

// `arguments` is what cuLaunchKernel takes, and `order` lists the threads, warp by warp.
#define EXPORT(kernel)                                                                         \
  extern "C" const int* describe_##kernel() { return shim::describe(kernel); }                 \
  extern "C" int run_##kernel(int block, int threads, const int* order, void** arguments) {    \
    shim::body = [] { shim::call(kernel); };                                                   \
    shim::arguments = arguments;                                                               \
    blockIdx.x = block;                                                                        \
    return shim::run_block(threads, order);                                                    \
  }
