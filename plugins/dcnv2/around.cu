// The kernels that may run before and after the fused one.
#include "common.cuh"

// NCHW to NHWC, for channels that fill whole pieces of 16 bytes. A block of 256 threads moves 64 pixels of 128 bytes.
extern "C" __global__ void __launch_bounds__(256)
    to_channels_last(const T* __restrict__ from, T* to, int channels, int area, int early) {
  constexpr int PIECE = 16 / sizeof(T);
  __shared__ uint4 tile[64][9];
  if (early) let_next_kernel_start();
  const int tiles = (area + 63) / 64, start = blockIdx.x % tiles * 64, first = blockIdx.y * 8 * PIECE;
  const long long image = (long long)(blockIdx.x / tiles) * channels * area;
#pragma unroll
  for (int i = threadIdx.x; i < 512; i += 256) {
    const int pixel = start + i % 64, channel = first + i / 64 * PIECE;
    union { T values[PIECE]; uint4 whole; } piece = {};
    if (pixel < area && channel < channels)
#pragma unroll
      for (int j = 0; j < PIECE; ++j) piece.values[j] = from[image + (long long)(channel + j) * area + pixel];
    tile[i % 64][i / 64] = piece.whole;
  }
  __syncthreads();
#pragma unroll
  for (int i = threadIdx.x; i < 512; i += 256) {
    const int pixel = start + i / 8, channel = first + i % 8 * PIECE;
    if (pixel < area && channel < channels)
      *reinterpret_cast<uint4*>(to + image + (long long)pixel * channels + channel) = tile[i / 8][i % 8];
  }
}

// Adds up the shares of a split sum, always in the same order, so that results repeat to the bit.
extern "C" __global__ void __launch_bounds__(256) add_shares(const float4* partial, T* y, int quads, int shares) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  wait_for_previous_kernel();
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
