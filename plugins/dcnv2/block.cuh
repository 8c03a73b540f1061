// The shape of a block of the fused kernel, and the position in its main loop.
#pragma once
#include "multiply.cuh"

// The multiplying threads come first: ACROSS warpgroups along the filter dimension and ALONG along the pixel dimension.
// If SAMPLERS is 0, they also sample the image and copy the filters. Otherwise that many warps do nothing but sample,
// and a last warp does nothing but copy.
constexpr int MULTIPLYING_THREADS = 128 * ACROSS * ALONG;
constexpr int SAMPLING_THREADS = SAMPLERS ? 32 * SAMPLERS : MULTIPLYING_THREADS;
constexpr int THREADS = MULTIPLYING_THREADS + (SAMPLERS ? SAMPLING_THREADS + 32 : 0);

constexpr int TILE_FILTERS = 64 * SLABS * ACROSS;
constexpr int TILE_PIXELS = PIXELS * ALONG;
constexpr int SAMPLE_STAGES = SAMPLERS ? STAGES : 2;  // tiles of samples in shared memory
constexpr int SAMPLE_BYTES = TILE_PIXELS * (UNIT == UNIT_SPLIT ? 256 : 128);  // of one such tile
constexpr int PIECE = 16 / sizeof(T);                 // channels in one 16-byte piece
constexpr int STEP = 8 * PIECE;                       // channels in one step of the main loop
constexpr int ROWS = SAMPLING_THREADS / 8;            // rows of a tile that the sampling threads fill at once

#if SAMPLERS
// All threads start with as many registers. The multiplying ones then take what their sums need, and the others
// get the rest.
static_assert(THREADS % 128 == 0, "registers change hands between whole warpgroups");
constexpr int FIRST_REGISTERS = 65536 / (THREADS * BLOCKS) / 8 * 8;
constexpr int MULTIPLYING_REGISTERS = (SLABS * PIXELS / 2 + (UNIT == UNIT_SPLIT ? PIXELS / 2 + 32 : 0) + 26 + 7) / 8 * 8;
constexpr int OTHER_REGISTERS =
    (FIRST_REGISTERS * THREADS - MULTIPLYING_REGISTERS * MULTIPLYING_THREADS) / (THREADS - MULTIPLYING_THREADS) / 8 * 8;

template <int COUNT>
__device__ inline void use_registers() {
  if constexpr (COUNT > FIRST_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  if constexpr (COUNT < FIRST_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
#endif

// A position in the main loop. The tap advances faster than the channel, because all taps of a patch of pixels read
// nearly the same bytes.
struct Cursor {
  int step, tap, channel;
  __device__ void advance(int taps) {
    ++step;
    if (++tap == taps) {
      tap = 0;
      channel += STEP;
    }
  }
};

// A barrier in shared memory (sm_90). A phase of it ends once all the arrivals and expected bytes have come.
struct Barrier {
  unsigned long long state;

  __device__ unsigned address() const { return __cvta_generic_to_shared(this); }
  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Returns once the phase with this number has ended. Phase -1 has ended from the start.
  __device__ void wait(int phase) const {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
                 ::"r"(address()), "r"(phase & 1) : "memory");
  }
};

// The tiles of the steps take turns in a ring of STAGES places. `count` is the number of steps before this one.
struct Turn {
  unsigned count;
  __device__ int stage() const { return count % STAGES; }
  __device__ int phase() const { return count / STAGES; }
};
