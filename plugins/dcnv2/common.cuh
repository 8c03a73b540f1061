// What all DCNv2 kernels share. DTYPE is 0 for fp32, 1 for fp16 and 2 for bf16.
// Conversions are in PTX, so that compiling needs no CUDA headers.
#pragma once

#if DTYPE == 0
using T = float;
__device__ inline float widen(T v) { return v; }
__device__ inline T narrow(float v) { return v; }
#elif DTYPE == 1
using T = unsigned short;
__device__ inline float widen(T v) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(v)); return r; }
__device__ inline T narrow(float v) { T r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(v)); return r; }
#else
using T = unsigned short;
__device__ inline float widen(T v) { return __uint_as_float(unsigned(v) << 16); }
__device__ inline T narrow(float v) { T r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(v)); return r; }
#endif

struct Problem {
  const T *x, *offset, *mask, *weight, *bias;  // mask and bias may be null
  T* y;
  int n, c, h, w, o, kh, kw, oh, ow, sh, sw, ph, pw, dh, dw, groups, dgroups, channels_last;
};

// The index of one element of an image with `channels` channels of `area` pixels.
__device__ inline long long at(const Problem& p, int image, int channel, int pixel, int channels, int area) {
  return p.channels_last ? ((long long)image * area + pixel) * channels + channel
                         : ((long long)image * channels + channel) * area + pixel;
}

// The four pixels around one sampling position. A corner outside the image has the pixel -1 and no weight.
struct Sample {
  int pixel[4];
  float weight[4];
};

__device__ inline Sample locate(const Problem& p, int image, int pixel, int dgroup, int tap) {
  const int taps = p.kh * p.kw, slot = dgroup * taps + tap, slots = p.dgroups * taps, area = p.oh * p.ow;
  const float mask = p.mask ? widen(p.mask[at(p, image, slot, pixel, slots, area)]) : 1.f;
  const float y = pixel / p.ow * p.sh - p.ph + tap / p.kw * p.dh +
                  widen(p.offset[at(p, image, 2 * slot, pixel, 2 * slots, area)]);
  const float x = pixel % p.ow * p.sw - p.pw + tap % p.kw * p.dw +
                  widen(p.offset[at(p, image, 2 * slot + 1, pixel, 2 * slots, area)]);
  const bool near = y > -1 && x > -1 && y < p.h && x < p.w;  // false for NaN, as in Paddle
  const int top = near ? floorf(y) : -2, left = near ? floorf(x) : -2;
  const float down = y - top, right = x - left;
  Sample s;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = top + i / 2, column = left + i % 2;
    const bool inside = row >= 0 && row < p.h && column >= 0 && column < p.w;
    s.pixel[i] = inside ? row * p.w + column : -1;
    s.weight[i] = inside ? (i / 2 ? down : 1 - down) * (i % 2 ? right : 1 - right) * mask : 0.f;
  }
  return s;
}
