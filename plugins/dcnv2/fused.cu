// DCNv2 as an implicit GEMM. The right operand is sampled on the fly, so no im2col buffer goes through global memory.
// x must be channels-last, and the channels of each group and deformable group must fill whole 16-byte pieces.
//
// A block computes TILE_FILTERS output channels for TILE_PIXELS pixels. Each step of the main loop covers 128 bytes of
// channels at one tap (kernel position). The loop is pipelined: while one step is multiplied, the samples of the next
// are interpolated from their four corners, and the corners of the step after that are loaded.
#include "filters.cuh"
#include "sampling.cuh"

constexpr int PITCH = TILE_FILTERS + 4;  // row pitch of the sums in shared memory; the padding avoids bank conflicts

__device__ inline void store1(float* to, float v) { *to = v; }
__device__ inline void store1(unsigned short* to, float v) { *to = narrow(v); }

// The blocks of a cluster (sm_90) each hold a share of one tile's sums, and add them up through distributed shared
// memory. Without a cluster, these functions act on the block alone.
#if CLUSTER > 1
#define CLUSTER_SHAPE __cluster_dims__(1, 1, CLUSTER)
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
__device__ inline float4 sum_shares(const float* sums) {
  float4 r = {0, 0, 0, 0};
#pragma unroll
  for (int rank = 0; rank < CLUSTER; ++rank) {
    const float4 v = *static_cast<const float4*>(__cluster_map_shared_rank(sums, rank));
    r = {r.x + v.x, r.y + v.y, r.z + v.z, r.w + v.w};
  }
  return r;
}
#else
#define CLUSTER_SHAPE
__device__ inline void sync_cluster() { __syncthreads(); }
__device__ inline float4 sum_shares(const float* sums) { return *reinterpret_cast<const float4*>(sums); }
#endif

// Writes the tile of sums from shared memory to `y`. The stores are coalesced in either layout.
template <typename Out>
__device__ inline void write_tile(const Problem& p, Out* y, const float* tile, const Place* places,
                                  int first_output, int output_count) {
  const int area = p.oh * p.ow;
  const bool vectorized = p.channels_last && p.o / p.groups % 4 == 0;
#pragma unroll 4
  for (int i = blockIdx.z % CLUSTER * THREADS + threadIdx.x; i < TILE_PIXELS * TILE_FILTERS / 4;
       i += CLUSTER * THREADS) {
    const int row = p.channels_last ? i / (TILE_FILTERS / 4) : i % TILE_PIXELS;
    const int column = 4 * (p.channels_last ? i % (TILE_FILTERS / 4) : i / TILE_PIXELS);
    const Place place = places[row];
    if (place.image >= p.n || column >= output_count) continue;
    const float4 v = sum_shares(tile + row * PITCH + column);
    Out* to = y + element_index(p, place.image, first_output + column, place.pixel, p.o, area);
    if (vectorized) {
      store4(to, v);
    } else {
      const long long stride = p.channels_last ? 1 : area;
      store1(to, v.x);
      if (column + 1 < output_count) store1(to + stride, v.y);
      if (column + 2 < output_count) store1(to + 2 * stride, v.z);
      if (column + 3 < output_count) store1(to + 3 * stride, v.w);
    }
  }
}

// In the grid, x counts the pixel tiles, y the filter tiles of all groups, and z the shares of the steps (split-K).
// If the shares do not form a cluster, each writes fp32 sums to its own copy of the output in `partial_sums`.
extern "C" __global__ void CLUSTER_SHAPE __launch_bounds__(THREADS, BLOCKS)
    fused(const __grid_constant__ TensorMap map, const Problem arguments, float* partial_sums) {
  Problem p = arguments;
  LAYER;  // overwrites the fields that do not depend on the input shape with compile-time constants
  const int taps = p.kh * p.kw;
  const int group_inputs = p.c / p.groups;
  const int group_outputs = p.o / p.groups;
  extern __shared__ __align__(1024) char shared[];  // Tiling.shared_bytes in tiling.py follows this layout
  Place* const places = reinterpret_cast<Place*>(shared);
  Barrier* const filled = reinterpret_cast<Barrier*>(places + TILE_PIXELS);  // a stage's tiles are ready
  Barrier* const emptied = filled + STAGES;                                  // they have been multiplied
  char* const filters = shared + (TILE_PIXELS * sizeof(Place) + 16 * STAGES + 1023) / 1024 * 1024;
  char* const samples = filters + STAGES * TILE_FILTERS * 128;
  Weights* const weights = reinterpret_cast<Weights*>(samples + SAMPLE_STAGES * SAMPLE_BYTES);
  Table table = {weights, reinterpret_cast<int*>(weights + taps * p.dgroups * TILE_PIXELS)};

  const int tiles = (group_outputs + TILE_FILTERS - 1) / TILE_FILTERS;
  const int group = p.groups > 1 ? blockIdx.y / tiles : 0;
  const int first_output = group * group_outputs + blockIdx.y % tiles * TILE_FILTERS;
  const int output_count = group_outputs % TILE_FILTERS ? (group + 1) * group_outputs - first_output : TILE_FILTERS;
  const int steps = taps * ((group_inputs + STEP - 1) / STEP);
  const int begin = steps * blockIdx.z / gridDim.z;
  const int end = steps * (blockIdx.z + 1) / gridDim.z;
  __builtin_assume(threadIdx.x < THREADS);
  const Cursor origin = {begin, begin % taps, begin / taps * STEP};
  FilterStream stream = {&map, p.weight, filters, filled, first_output, output_count,
                         taps, group_inputs, begin, end, origin};
#if BULK
  if (threadIdx.x == FilterStream::COPYING_THREAD) {
    for (int stage = 0; stage < STAGES; ++stage) {
      filled[stage].start(1 + SAMPLERS);
      emptied[stage].start(MULTIPLYING_THREADS / 32);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
#endif
  for (int i = threadIdx.x; i < TILE_PIXELS; i += THREADS) places[i] = place_of(p, blockIdx.x * TILE_PIXELS + i);
  // In NCHW, the previous kernel is our transpose, which writes only x. Otherwise it may write any input.
  if (p.channels_last) wait_for_previous_kernel();
  stream.start();
  let_next_kernel_start();
  __syncthreads();
  table.fill(p, places);
  __syncthreads();
  if (!p.channels_last) wait_for_previous_kernel();

  // The shuffle tells the compiler that `warp` is the same in all its threads.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int my_filters = warp / 4 % ACROSS * 64 * SLABS;
  const int my_pixels = warp / 4 / ACROSS * PIXELS;
  Sampler sampler = {p, table, group * group_inputs, end, threadIdx.x - (SAMPLERS ? MULTIPLYING_THREADS : 0), origin};
  auto sample_tile = [&](int step) { return samples + stream.turn(step).count % SAMPLE_STAGES * SAMPLE_BYTES; };
  auto multiply_step = [&](Sums& sums, int step) {
    multiply(sums, stream.tile(step) + my_filters * 128, sample_tile(step) + my_pixels * 128);
  };
  // Adds the bias, and collects the sums in the shared memory that held the filters.
  float* const tile = reinterpret_cast<float*>(filters);
  auto collect = [&](const Sums& sums) {
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2 * SLABS; ++half) {
      const int column = my_filters + first_filter() + half / 2 * 64 + half % 2 * 8;
      const bool has_bias = p.bias && blockIdx.z == 0 && column < output_count;
      const float bias = has_bias ? widen(p.bias[first_output + column]) : 0.f;
#pragma unroll
      for (int j = 0; j < PIXELS / 4; ++j)
        tile[(my_pixels + first_pixel() + j / 2 * 8 + j % 2) * PITCH + column] =
            sums[half / 2][j / 2 * 4 + half % 2 * 2 + j % 2] + bias;
    }
  };
  auto write_out = [&] {
    sync_cluster();
    if (gridDim.z == CLUSTER)
      write_tile(p, p.y, tile, places, first_output, output_count);
    else
      write_tile(p, partial_sums + (long long)blockIdx.z * p.n * p.o * p.oh * p.ow, tile, places,
                 first_output, output_count);
    if (CLUSTER > 1) sync_cluster();  // a block must not exit while others still read its shared memory
  };

#if SAMPLERS
  // Each warp has one job, and waits only for the stage that it needs next.
  if (warp < MULTIPLYING_THREADS / 32) {
    use_registers<MULTIPLYING_REGISTERS>();
    Sums sums = {};
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      const Turn turn = stream.turn(step);
      filled[turn.stage()].wait(turn.phase());
      publish_tiles();  // the samplers leave this out, since it would wait for the loads that they have in flight
      multiply_step(sums, step);
      finish_multiplying(sums);
      emptied[turn.stage()].arrive_as_warp();
    }
    collect(sums);
    write_out();
  } else {
    use_registers<OTHER_REGISTERS>();
    if (warp < MULTIPLYING_THREADS / 32 + SAMPLERS) {
      sampler.start();
#pragma unroll 1
      for (int step = begin; step < end; ++step) {
        const Turn turn = stream.turn(step);
        emptied[turn.stage()].wait(turn.phase() - 1);
        sampler.fill(sample_tile(step));
        filled[turn.stage()].arrive_as_warp();
      }
    } else {
#pragma unroll 1
      while (stream.next.step < end) {
        const Turn turn = stream.turn(stream.next.step);
        emptied[turn.stage()].wait(turn.phase() - 1);
        stream.request();
      }
    }
    __syncthreads();  // the one in `collect`
    write_out();
  }
#else
  Sums sums = {};
  sampler.start();
  sampler.fill(sample_tile(begin));
  for (int step = begin; step < end; ++step) {
    publish_tiles();
    stream.await(step);
    multiply_step(sums, step);
    if (step + 1 < end) sampler.fill(sample_tile(step + 1));
    finish_multiplying(sums);
  }
  collect(sums);
  write_out();
#endif
}
