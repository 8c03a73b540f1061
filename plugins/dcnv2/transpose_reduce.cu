// The two helpers of the fused kernel: a transpose that runs before it if x is NCHW, and a reduction that runs after
// it if the sum is split among blocks (split-K).
#include "common.cuh"

constexpr int PIECE = 16 / sizeof(T);

// Transposes a square of PIECE channels by PIECE pixels in registers. Both sides must be aligned to 16 bytes.
__device__ inline void transpose_square(const T* from, T* to, int channels, int area) {
  union Piece {
    T values[PIECE];
    uint4 vector;
  } rows[PIECE];
#pragma unroll
  for (int i = 0; i < PIECE; ++i) rows[i].vector = __ldg(reinterpret_cast<const uint4*>(from + (long long)i * area));
#pragma unroll
  for (int pixel = 0; pixel < PIECE; ++pixel) {
    Piece column;
#pragma unroll
    for (int i = 0; i < PIECE; ++i) column.values[i] = rows[i].values[pixel];
    *reinterpret_cast<uint4*>(to + (long long)pixel * channels) = column.vector;
  }
}

// Transposes NCHW to NHWC. The channels of a pixel must fill a whole number of 16-byte pieces.
// A block of 256 threads moves 128 bytes of channels for each of 64 pixels.
extern "C" __global__ void __launch_bounds__(256)
    to_channels_last(const T* __restrict__ from, T* to, int channels, int area, int start_next_early) {
  __shared__ uint4 tile[64][9];
  if (start_next_early) let_next_kernel_start();
  const int tiles = (area + 63) / 64;
  const int first_pixel = blockIdx.x % tiles * 64;
  const int first_channel = blockIdx.y * 8 * PIECE;
  const long long image_offset = (long long)(blockIdx.x / tiles) * channels * area;
  if (area % PIECE == 0) {  // then a few threads do it all, with wide loads
    const int pixel = first_pixel + threadIdx.x / 8 * PIECE;
    const int channel = first_channel + threadIdx.x % 8 * PIECE;
    if (pixel < min(area, first_pixel + 64) && channel < channels)
      transpose_square(from + image_offset + (long long)channel * area + pixel,
                       to + image_offset + (long long)pixel * channels + channel, channels, area);
    return;
  }
#pragma unroll
  for (int i = threadIdx.x; i < 512; i += 256) {
    const int pixel = first_pixel + i % 64;
    const int channel = first_channel + i / 64 * PIECE;
    union { T values[PIECE]; uint4 vector; } piece = {};
    if (pixel < area && channel < channels)
#pragma unroll
      for (int j = 0; j < PIECE; ++j) piece.values[j] = from[image_offset + (long long)(channel + j) * area + pixel];
    tile[i % 64][i / 64] = piece.vector;
  }
  __syncthreads();
#pragma unroll
  for (int i = threadIdx.x; i < 512; i += 256) {
    const int pixel = first_pixel + i / 8;
    const int channel = first_channel + i % 8 * PIECE;
    if (pixel < area && channel < channels)
      *reinterpret_cast<uint4*>(to + image_offset + (long long)pixel * channels + channel) = tile[i / 8][i % 8];
  }
}

// Adds up the shares of a split sum. The order is fixed, so that results are bitwise reproducible.
// Each thread handles one of `quads` groups of four neighbouring output elements.
extern "C" __global__ void __launch_bounds__(256) add_shares(const float4* partial, T* y, int quads, int shares) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (i >= quads) return;
  float4 sum = {0, 0, 0, 0};
  for (int start = 0; start < shares; start += 8) {
    float4 v[8] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j)
      if (start + j < shares) v[j] = __ldcg(partial + (long long)(start + j) * quads + i);
#pragma unroll
    for (int j = 0; j < 8; ++j) sum = {sum.x + v[j].x, sum.y + v[j].y, sum.z + v[j].z, sum.w + v[j].w};
  }
  store4(y + 4ll * i, sum);
}
