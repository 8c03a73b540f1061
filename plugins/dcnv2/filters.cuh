// Streams tiles of filters into shared memory, STAGES - 1 steps ahead of the multiplication. What lies past the last
// filter or channel arrives as zeros. Hopper's copy engine does it where there is one (BULK), which leaves the load
// units to the sampling.
#pragma once
#include "multiply.cuh"

constexpr int THREADS = 128 * ACROSS * ALONG;  // warpgroups across the filters, and along the pixels
constexpr int TILE_FILTERS = 64 * SLABS * ACROSS, TILE_PIXELS = PIXELS * ALONG;
constexpr int PIECE = 16 / sizeof(T), STEP = 8 * PIECE;  // channels in 16 bytes, and in a step
constexpr int ROWS = THREADS / 8;                        // rows of a tile that the block's threads fill at once

struct alignas(64) TensorMap {
  char opaque[128];
};

// Taps advance before channels, since the taps of a patch of pixels read nearly the same bytes.
struct Cursor {
  int step, tap, channel;
  __device__ void advance(int taps) {
    ++step;
    if (++tap == taps) tap = 0, channel += STEP;
  }
};

struct FilterStream {
  const TensorMap* map;
  const T* weight;
  char *tiles, *barriers;
  int first, count, taps, inputs, begin, end;
  Cursor next;

  __device__ int stage(int step) const { return unsigned(step - begin) % STAGES; }
  __device__ char* tile(int step) const { return tiles + stage(step) * TILE_FILTERS * 128; }

#if BULK
  __device__ void start() {
    if (threadIdx.x == 0) {
      for (int i = 0; i < STAGES; ++i)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(barriers + 8 * i)) : "memory");
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    for (int i = 0; i < STAGES - 1; ++i) request();
  }

  __device__ void request() {
    if (threadIdx.x == 0 && next.step < end) {
      const unsigned barrier = address(barriers + 8 * stage(next.step));
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(TILE_FILTERS * 128) : "memory");
#pragma unroll
      for (int row = 0; row < TILE_FILTERS; row += 256)  // the most rows of one copy
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                     ::"r"(address(tile(next.step) + row * 128)), "l"(map), "r"(next.channel), "r"(next.tap),
                       "r"(first + row), "r"(barrier) : "memory");
    }
    __syncwarp();
    next.advance(taps);
  }

  // Also the block's barrier: after it, every thread has finished the step before.
  __device__ void await(int step) {
    __syncthreads();
    request();
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
                 ::"r"(address(barriers + 8 * stage(step))), "r"(unsigned(step - begin) / STAGES % 2) : "memory");
  }
#else
  __device__ void start() {
    for (int i = 0; i < STAGES - 1; ++i) request();
  }

  __device__ void request() {
    const int channel = next.channel + threadIdx.x % 8 * PIECE;
#pragma unroll
    for (int i = 0; i < TILE_FILTERS; i += ROWS) {
      const int row = i + threadIdx.x / 8;
      const bool real = row < count && channel < inputs;
      const T* from = real ? weight + ((first + row) * taps + next.tap) * inputs + channel : weight;
      if (next.step < end && row < TILE_FILTERS)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(address(tile(next.step) + piece(row, threadIdx.x % 8))), "l"(from), "r"(real ? 16 : 0) : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    next.advance(taps);
  }

  __device__ void await(int) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    request();
  }
#endif
};
