// DCNv2 for any configuration, in fp32 arithmetic. A block of 256 threads computes 32 pixels by 32 output channels
// of one group, and samples 32 terms at a time into shared memory.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(256) general(const Problem p) {
  __shared__ float samples[32][33], filters[32][33];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int inputs = p.c / p.groups, outputs = p.o / p.groups, terms = p.kh * p.kw * inputs;
  const int tiles = (outputs + 31) / 32, group = blockIdx.y / tiles, first = blockIdx.y % tiles * 32;
  const int area = p.oh * p.ow;
  const long long position = blockIdx.x * 32ll + lane;
  const int image = position / area, pixel = position % area;
  const Place place = {image, pixel, pixel / p.ow, pixel % p.ow};

  float sums[4] = {};
  for (int start = 0; start < terms; start += 32) {
    for (int i = warp; i < 32; i += 8) {
      float value = 0;
      if (image < p.n && start + i < terms) {
        const int channel = group * inputs + (start + i) % inputs;
        const Sample s = locate(p, place, channel / (p.c / p.dgroups) * p.kh * p.kw + (start + i) / inputs);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          if (s.weight[j] != 0)
            value += s.weight[j] * widen(p.x[at(p, image, channel, s.corner + j / 2 * p.w + j % 2, p.c, p.h * p.w)]);
      }
      samples[i][lane] = value;
      const bool real = first + i < outputs && start + lane < terms;
      filters[i][lane] = real ? widen(p.weight[(long long)(group * outputs + first + i) * terms + start + lane]) : 0.f;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 32; ++k)
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] += samples[k][lane] * filters[warp + 8 * j][k];
    __syncthreads();
  }

#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int local = first + warp + 8 * j, channel = group * outputs + local;
    if (image < p.n && local < outputs)
      p.y[at(p, image, channel, pixel, p.o, area)] = narrow(sums[j] + (p.bias ? widen(p.bias[channel]) : 0.f));
  }
}
