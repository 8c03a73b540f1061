// DCNv2 as one matrix product whose right side is sampled on the fly, so no column buffer goes through memory.
// x must be channels-last, with whole pieces of 16 bytes in each group and deformable group.
//
// A block takes TILE_FILTERS output channels of TILE_PIXELS pixels. Each step covers one tap of 128 bytes of channels.
// While a step is multiplied, the next is blended from its four corners, and the one after that is being loaded.
#include "filters.cuh"

constexpr int TASKS = (TILE_PIXELS + ROWS - 1) / ROWS;
constexpr int PITCH = TILE_FILTERS + 4;  // of the sums in shared memory; the padding avoids bank conflicts
constexpr int STRIP = 16;

// Pixels are numbered down strips of the image, so that a tile is a compact patch whose samples stay in L1.
__device__ inline Place place_of(const Problem& p, int position) {
  const int area = p.oh * p.ow, strip = p.ow < 2 * STRIP ? p.ow : STRIP;
  const int left = position % area / (strip * p.oh) * strip, within = position % area - left * p.oh;
  const int width = min(strip, p.ow - left), row = within / width, column = left + within % width;
  return {position / area, row * p.ow + column, row, column};
}

struct Corners {
  uint4 values[4];
  float4 weights;
};

__device__ inline uint4 load_if_weighed(const char* from, float weight) {
  uint4 r = {0, 0, 0, 0};
  asm volatile("{.reg .pred p; setp.neu.f32 p, %5, 0f00000000; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(r.x), "+r"(r.y), "+r"(r.z), "+r"(r.w)
               : "l"(from), "f"(weight));
  return r;
}

__device__ inline unsigned blend(float4 w, unsigned a, unsigned b, unsigned c, unsigned d) {
#if DTYPE == 0
  const float v = w.x * __uint_as_float(a) + w.y * __uint_as_float(b) + w.z * __uint_as_float(c) + w.w * __uint_as_float(d);
  unsigned r = __float_as_uint(v);
  if (UNIT != UNIT_FMA) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(v));  // tensor cores would truncate
  return r;
#else
  const float2 p = unpack(a), q = unpack(b), r = unpack(c), s = unpack(d);
  return pack(w.x * p.x + w.y * q.x + w.z * r.x + w.w * s.x, w.x * p.y + w.y * q.y + w.z * r.y + w.w * s.y);
#endif
}

__device__ inline void put(float* to, float v) { *to = v; }
__device__ inline void put(unsigned short* to, float v) { *to = narrow(v); }

// The blocks of a cluster (sm_90) hold shares of one tile, and add them up through each other's shared memory.
#if CLUSTER > 1
#define CLUSTER_SHAPE __cluster_dims__(1, 1, CLUSTER)
__device__ inline void meet() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }
__device__ inline float4 total(const float* sums) {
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
__device__ inline void meet() { __syncthreads(); }
__device__ inline float4 total(const float* sums) { return *reinterpret_cast<const float4*>(sums); }
#endif

// Writes the tile from shared memory, with neighbouring threads on neighbouring addresses in either layout.
template <typename Out>
__device__ inline void write_tile(const Problem& p, Out* y, const float* tile, const Place* places, int first, int count) {
  const int area = p.oh * p.ow;
  const bool whole = p.channels_last && p.o / p.groups % 4 == 0;
#pragma unroll 4
  for (int i = blockIdx.z % CLUSTER * THREADS + threadIdx.x; i < TILE_PIXELS * TILE_FILTERS / 4; i += CLUSTER * THREADS) {
    const int row = p.channels_last ? i / (TILE_FILTERS / 4) : i % TILE_PIXELS;
    const int column = 4 * (p.channels_last ? i % (TILE_FILTERS / 4) : i / TILE_PIXELS);
    const Place place = places[row];
    if (place.image >= p.n || column >= count) continue;
    const float4 v = total(tile + row * PITCH + column);
    Out* to = y + at(p, place.image, first + column, place.pixel, p.o, area);
    if (whole) {
      store4(to, v);
    } else {
      const long long stride = p.channels_last ? 1 : area;
      put(to, v.x);
      if (column + 1 < count) put(to + stride, v.y);
      if (column + 2 < count) put(to + 2 * stride, v.z);
      if (column + 3 < count) put(to + 3 * stride, v.w);
    }
  }
}

// The grid is pixel tiles, by filter tiles of all groups, by shares of the steps. Shares that are no cluster each
// write fp32 sums to their own copy of the output in `partial`.
extern "C" __global__ void CLUSTER_SHAPE __launch_bounds__(THREADS, BLOCKS)
    fused(const __grid_constant__ TensorMap map, const Problem given, float* partial) {
  Problem p = given;
  LAYER;  // sets again, as constants, the fields that no change of input shape can alter
  const int taps = p.kh * p.kw, slots = taps * p.dgroups, inputs = p.c / p.groups, outputs = p.o / p.groups;
  extern __shared__ __align__(1024) char shared[];  // Tiling.shared_bytes in tiling.py follows this layout
  Place* const places = reinterpret_cast<Place*>(shared);
  char* const barriers = shared + TILE_PIXELS * sizeof(Place);
  char* const filters = shared + (TILE_PIXELS * sizeof(Place) + 8 * STAGES + 1023) / 1024 * 1024;
  char* const samples = filters + STAGES * TILE_FILTERS * 128;
  float4* const weights = reinterpret_cast<float4*>(samples + 2 * TILE_PIXELS * 128);
  int* const corners = reinterpret_cast<int*>(weights + slots * TILE_PIXELS);

  const int tiles = (outputs + TILE_FILTERS - 1) / TILE_FILTERS, group = p.groups > 1 ? blockIdx.y / tiles : 0;
  const int first = group * outputs + blockIdx.y % tiles * TILE_FILTERS;
  const int count = outputs % TILE_FILTERS ? (group + 1) * outputs - first : TILE_FILTERS;
  const int steps = taps * ((inputs + STEP - 1) / STEP);
  const int begin = steps * blockIdx.z / gridDim.z, end = steps * (blockIdx.z + 1) / gridDim.z;
  __builtin_assume(threadIdx.x < THREADS);
  const int row = threadIdx.x / 8, own = piece(row, threadIdx.x % 8);
  const Cursor origin = {begin, begin % taps, begin / taps * STEP};
  FilterStream stream = {&map, p.weight, filters, barriers, first, count, taps, inputs, begin, end, origin};
  stream.start();
  let_next_kernel_start();

  // Where each pixel samples at each tap is worked out once, and serves all channels.
  for (int i = threadIdx.x; i < TILE_PIXELS; i += THREADS) places[i] = place_of(p, blockIdx.x * TILE_PIXELS + i);
  __syncthreads();
  constexpr int BATCH = (9 * TILE_PIXELS + THREADS - 1) / THREADS;  // a 3x3 kernel's loads are all in flight at once
  for (int start = threadIdx.x; start < slots * TILE_PIXELS; start += BATCH * THREADS) {
    Sample found[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      const int i = min(start + j * THREADS, slots * TILE_PIXELS - 1);
      Place place = places[i % TILE_PIXELS];
      place.image = min(place.image, p.n - 1);  // a tile past the end computes what is never stored
      found[j] = locate(p, place, i / TILE_PIXELS);
      found[j].corner += place.image * p.h * p.w;
    }
#pragma unroll
    for (int j = 0; j < BATCH; ++j)
      if (const int i = start + j * THREADS; i < slots * TILE_PIXELS) {
        weights[i] = {found[j].weight[0], found[j].weight[1], found[j].weight[2], found[j].weight[3]};
        corners[i] = found[j].corner;
      }
  }
  __syncthreads();
  wait_for_previous_kernel();  // which may have been transposing x

  Corners held[TASKS];
  Cursor loading = origin;
  loading.channel += threadIdx.x % 8 * PIECE;
  const int pitch = p.c * sizeof(T);
  auto has = [&](int task) { return (task + 1) * ROWS <= TILE_PIXELS || row + task * ROWS < TILE_PIXELS; };
  auto load = [&](int task) {
    if (loading.step >= end) return;
    const bool real = inputs % STEP == 0 || loading.channel < inputs;
    const int channel = group * inputs + loading.channel;
    const int dgroup = p.dgroups > 1 && real ? channel / (p.c / p.dgroups) : 0;
    const int entry = (dgroup * taps + loading.tap) * TILE_PIXELS + row + task * ROWS;
    const float4 w = held[task].weights = real ? weights[entry] : float4{0, 0, 0, 0};
    const char* const top = reinterpret_cast<const char*>(p.x + channel) + (long long)corners[entry] * pitch;
    const char* const bottom = top + (long long)p.w * pitch;
    held[task].values[0] = load_if_weighed(top, w.x);
    held[task].values[1] = load_if_weighed(top + pitch, w.y);
    held[task].values[2] = load_if_weighed(bottom, w.z);
    held[task].values[3] = load_if_weighed(bottom + pitch, w.w);
  };
  // Turns the corners in hand into a tile of samples, and starts loading the next.
  auto prepare = [&](int step) {
    char* const tile = samples + (step & 1) * TILE_PIXELS * 128 + own;
#pragma unroll
    for (int task = 0; task < TASKS; ++task)
      if (has(task)) {
        const auto& [v, w] = held[task];
        *reinterpret_cast<uint4*>(tile + task * ROWS * 128) = {
            blend(w, v[0].x, v[1].x, v[2].x, v[3].x), blend(w, v[0].y, v[1].y, v[2].y, v[3].y),
            blend(w, v[0].z, v[1].z, v[2].z, v[3].z), blend(w, v[0].w, v[1].w, v[2].w, v[3].w)};
        load(task);
      }
    loading.advance(taps);
  };

  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);  // tells the compiler that it is uniform
  const int my_filters = warpgroup % ACROSS * 64 * SLABS, my_pixels = warpgroup / ACROSS * PIXELS;
  Sums sums = {};
#pragma unroll
  for (int task = 0; task < TASKS; ++task)
    if (has(task)) load(task);
  loading.advance(taps);
  prepare(begin);
  for (int step = begin; step < end; ++step) {
    publish_tiles();
    stream.await(step);
    multiply(sums, stream.tile(step) + my_filters * 128, samples + ((step & 1) * TILE_PIXELS + my_pixels) * 128);
    if (step + 1 < end) prepare(step + 1);
    finish_multiplying(sums);
  }
  __syncthreads();

  float* const tile = reinterpret_cast<float*>(filters);
#pragma unroll
  for (int half = 0; half < 2 * SLABS; ++half) {
    const int column = my_filters + first_filter() + half / 2 * 64 + half % 2 * 8;
    const float bias = p.bias && blockIdx.z == 0 && column < count ? widen(p.bias[first + column]) : 0.f;
#pragma unroll
    for (int j = 0; j < PIXELS / 4; ++j)
      tile[(my_pixels + first_pixel() + j / 2 * 8 + j % 2) * PITCH + column] =
          sums[half / 2][j / 2 * 4 + half % 2 * 2 + j % 2] + bias;
  }
  meet();
  if (gridDim.z == CLUSTER)
    write_tile(p, p.y, tile, places, first, count);
  else
    write_tile(p, partial + (long long)blockIdx.z * p.n * p.o * p.oh * p.ow, tile, places, first, count);
  if (CLUSTER > 1) meet();  // a block's shared memory must outlive its neighbours' reads
}
