// Samples the image into the tiles that are multiplied. A table holds where each pixel of a tile samples at each tap.
#pragma once
#include "block.cuh"

constexpr int STRIP = 16;  // width of a strip, in pixels

// Returns the output pixel with the number `position`. Pixels are numbered down vertical strips of the image, so that
// a tile is a compact patch whose samples stay in the L1 cache.
__device__ inline Place place_of(const Problem& p, int position) {
  const int area = p.oh * p.ow;
  const int strip = p.ow < 2 * STRIP ? p.ow : STRIP;
  const int left = position % area / (strip * p.oh) * strip;
  const int index_in_strip = position % area - left * p.oh;
  const int width = min(strip, p.ow - left);
  const int row = index_in_strip / width;
  const int column = left + index_in_strip % width;
  return {position / area, row * p.ow + column, row, column};
}

// The weights of the four corners of a sample, in the kernel's dtype. `counts` is 0 for a weight of zero, and
// `factor` is the weight as an operand of FMA.
#if DTYPE == 0
struct alignas(16) Weights {
  float values[4];

  __device__ static Weights of(const Sample& s) { return {{s.weight[0], s.weight[1], s.weight[2], s.weight[3]}}; }
  __device__ unsigned counts(int corner) const { return __float_as_uint(values[corner]) & 0x7fffffff; }
  __device__ unsigned factor(int corner) const { return __float_as_uint(values[corner]); }
};
#define FMA "fma.rn.f32"
#else
// A word holds two values. Interpolating both at once in 16 bits takes a quarter of the instructions that fp32 would.
struct alignas(8) Weights {
  unsigned pairs[2];

  __device__ static Weights of(const Sample& s) {
    return {{pack(s.weight[0], s.weight[1]), pack(s.weight[2], s.weight[3])}};
  }
  __device__ unsigned counts(int corner) const { return pairs[corner / 2] & (corner % 2 ? 0x7fff0000 : 0x7fff); }
  __device__ unsigned factor(int corner) const {
    unsigned twice;
    if (corner % 2)
      asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(twice) : "r"(pairs[corner / 2]));
    else
      asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(twice) : "r"(pairs[corner / 2]));
    return twice;
  }
};
#if DTYPE == 1
#define FMA "fma.rn.f16x2"
#else
#define FMA "fma.rn.bf16x2"
#endif
#endif

// One 16-byte piece of channels from each of the four pixels around a sampling position. A corner whose weight is zero
// is not loaded, and counts as zeros.
struct Corners {
  uint4 pieces[4];
  Weights weights;

  __device__ void load(int corner, const char* from) {
    uint4& to = pieces[corner] = {0, 0, 0, 0};
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
                 : "l"(from), "r"(weights.counts(corner)));
  }

  __device__ uint4 interpolated() const {
    unsigned sum[4] = {};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const unsigned words[] = {pieces[corner].x, pieces[corner].y, pieces[corner].z, pieces[corner].w};
#pragma unroll
      for (int i = 0; i < 4; ++i) asm(FMA " %0, %1, %2, %0;" : "+r"(sum[i]) : "r"(words[i]), "r"(weights.factor(corner)));
    }
    // Round to TF32 here, because tensor cores would truncate.
    if (DTYPE == 0 && (UNIT == UNIT_MMA || UNIT == UNIT_WGMMA))
      for (unsigned& word : sum) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    return {sum[0], sum[1], sum[2], sum[3]};
  }

  __device__ void store(char* to) const {
#if UNIT == UNIT_SPLIT
    const Split sample(interpolated());
    *reinterpret_cast<uint4*>(to) = sample.high;
    *reinterpret_cast<uint4*>(to + TILE_PIXELS * 128) = sample.low;
#else
    *reinterpret_cast<uint4*>(to) = interpolated();
#endif
  }
};

// For each tap of each deformable group, and each pixel of the tile: the weights, and the pixel of the first corner.
struct Table {
  Weights* weights;
  int* corners;

  // The whole block calls this. Each position is computed once, and serves all channels.
  __device__ void fill(const Problem& p, const Place* places) {
    const int entries = p.kh * p.kw * p.dgroups * TILE_PIXELS;
    // A batch is large enough that all the loads for a 3x3 kernel are in flight at once.
    constexpr int BATCH = (9 * TILE_PIXELS + THREADS - 1) / THREADS;
    for (int start = threadIdx.x; start < entries; start += BATCH * THREADS) {
      Sample located[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const int i = min(start + j * THREADS, entries - 1);
        Place place = places[i % TILE_PIXELS];
        place.image = min(place.image, p.n - 1);  // pixels past the end of the batch are computed but never stored
        located[j] = locate(p, place, i / TILE_PIXELS);
        located[j].corner += place.image * p.h * p.w;
      }
#pragma unroll
      for (int j = 0; j < BATCH; ++j)
        if (const int i = start + j * THREADS; i < entries) {
          weights[i] = Weights::of(located[j]);
          corners[i] = located[j].corner;
        }
    }
  }
};

// One sampling thread. In each step it has several tasks, each of which is one 16-byte piece of one row of the tile.
// It does them in rounds, and the corners of the next round are on their way while it interpolates.
struct Sampler {
  static constexpr int TASKS = (TILE_PIXELS + ROWS - 1) / ROWS;
#if SAMPLERS
  static constexpr int ROOM = (OTHER_REGISTERS - 24) / (17 + sizeof(Weights) / 2);  // tasks that the registers hold
  static constexpr int ROUNDS = (TASKS + ROOM - 1) / ROOM;
#else
  static constexpr int ROUNDS = 1;
#endif
  static constexpr int PER_ROUND = (TASKS + ROUNDS - 1) / ROUNDS;

  // What the table says of one task.
  struct Entry {
    Weights weights;
    int corner;
  };

  const Problem& p;
  Table table;
  int first_channel;  // of the group
  int end;            // the step after the last
  unsigned thread;    // its number among the sampling threads
  Cursor loading;
  Corners loaded[PER_ROUND];

  __device__ int row(int task) const { return thread / 8 + task * ROWS; }
  __device__ bool has(int task) const {
    return (task + 1) * ROWS <= TILE_PIXELS || (task < TASKS && row(task) < TILE_PIXELS);
  }

  __device__ void start() {
    loading.channel += thread % 8 * PIECE;
#pragma unroll
    for (int task = 0; task < PER_ROUND; ++task) load(loaded[task], look_up(task));
    if (ROUNDS == 1) loading.advance(p.kh * p.kw);
  }

  // Fills this thread's part of the next step's tile.
  __device__ void fill(char* tile) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int next_round = (round + 1) % ROUNDS;
#if SAMPLERS
      // There are few sampling warps to hide a lookup's latency, so all of a round's lookups come first.
      Entry entries[PER_ROUND];
#pragma unroll
      for (int i = 0; i < PER_ROUND; ++i) entries[i] = look_up(next_round * PER_ROUND + i);
#endif
#pragma unroll
      for (int i = 0; i < PER_ROUND; ++i) {
        const int task = round * PER_ROUND + i;
        if (has(task)) loaded[i].store(tile + piece_offset(row(task), thread % 8));
#if SAMPLERS
        if (next_round * PER_ROUND + i < TASKS) load(loaded[i], entries[i]);
#else
        if (has(task) && loading.step < end) load(loaded[i], look_up(task));
#endif
      }
      if (next_round == ROUNDS - 1) loading.advance(p.kh * p.kw);
    }
  }

  // Returns a task's entry for the step at `loading`. Where there is nothing to load, its weights are zero.
  __device__ Entry look_up(int task) const {
    const int group_inputs = p.c / p.groups;
    const bool in_bounds = loading.step < end && (group_inputs % STEP == 0 || loading.channel < group_inputs);
    const int dgroup = p.dgroups > 1 && in_bounds ? (first_channel + loading.channel) / (p.c / p.dgroups) : 0;
    const int at = (dgroup * p.kh * p.kw + loading.tap) * TILE_PIXELS + row(task);
    return in_bounds && has(task) ? Entry{table.weights[at], table.corners[at]} : Entry{};
  }

  __device__ void load(Corners& to, const Entry& entry) const {
    const int pixel_bytes = p.c * sizeof(T);
    const char* const top =
        reinterpret_cast<const char*>(p.x + (first_channel + loading.channel)) + (long long)entry.corner * pixel_bytes;
    const char* const bottom = top + (long long)p.w * pixel_bytes;
    to.weights = entry.weights;
    to.load(0, top);
    to.load(1, top + pixel_bytes);
    to.load(2, bottom);
    to.load(3, bottom + pixel_bytes);
  }
};
