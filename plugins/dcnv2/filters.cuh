// Streams tiles of filters into shared memory, ahead of the multiplication. Elements past the last filter or channel
// are filled with zeros. With BULK, Hopper's copy engine (TMA) does the copies, which leaves the load units free for
// sampling. Otherwise they use cp.async.
#pragma once
#include "block.cuh"

// A CUtensorMap, which launch.py encodes.
struct alignas(64) TensorMap {
  char opaque[128];
};

// The pipeline of filter tiles for the steps from `begin` to `end`. start() fills it, request() begins the next copy,
// and await(step) returns once the tile of `step` has arrived.
struct FilterStream {
  const TensorMap* map;
  const T* weight;
  char* tiles;
  Barrier* filled;  // one for each stage
  int first_filter, filter_count, taps, group_inputs, begin, end;
  Cursor next;

  __device__ Turn turn(int step) const { return {unsigned(step - begin)}; }
  __device__ char* tile(int step) const { return tiles + turn(step).stage() * TILE_FILTERS * 128; }

  __device__ void start() {
    for (int i = 0; i < STAGES - 1; ++i) request();
  }

#if BULK
  static constexpr int COPYING_THREAD = SAMPLERS ? THREADS - 32 : 0;

  __device__ void request() {
    if (threadIdx.x == COPYING_THREAD && next.step < end) {
      Barrier& barrier = filled[turn(next.step).stage()];
      barrier.arrive_expecting(TILE_FILTERS * 128);
#pragma unroll
      for (int row = 0; row < TILE_FILTERS; row += 256)  // one copy moves at most 256 rows
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4}], [%5];"
                     ::"r"(shared_address(tile(next.step) + row * 128)), "l"(map), "r"(next.channel), "r"(next.tap),
                       "r"(first_filter + row), "r"(barrier.address()) : "memory");
    }
    __syncwarp();
    next.advance(taps);
  }

  // This is also the block's barrier: once it returns, every thread has finished the previous step.
  __device__ void await(int step) {
    __syncthreads();
    request();
    filled[turn(step).stage()].wait(turn(step).phase());
  }
#else
  __device__ void request() {
    const int channel = next.channel + threadIdx.x % 8 * PIECE;
#pragma unroll
    for (int i = 0; i < TILE_FILTERS; i += ROWS) {
      const int row = i + threadIdx.x / 8;
      const bool in_bounds = row < filter_count && channel < group_inputs;
      const T* from =
          in_bounds ? weight + ((first_filter + row) * taps + next.tap) * group_inputs + channel : weight;
      if (next.step < end && row < TILE_FILTERS)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(shared_address(tile(next.step) + piece_offset(row, threadIdx.x % 8))), "l"(from),
                       "r"(in_bounds ? 16 : 0) : "memory");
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
