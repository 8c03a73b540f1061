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
__device__ inline unsigned pack(float low, float high) {
  unsigned r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
__device__ inline float2 unpack(unsigned v) {
  float2 r;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}" : "=f"(r.x), "=f"(r.y) : "r"(v));
  return r;
}
#else
using T = unsigned short;
__device__ inline float widen(T v) { return __uint_as_float(unsigned(v) << 16); }
__device__ inline T narrow(float v) { T r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(v)); return r; }
__device__ inline unsigned pack(float low, float high) {
  unsigned r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
__device__ inline float2 unpack(unsigned v) { return {__uint_as_float(v << 16), __uint_as_float(v & 0xffff0000u)}; }
#endif

struct Problem {
  const T *x, *offset, *mask, *weight, *bias;  // mask and bias may be null
  T* y;
  int n, c, h, w, o, kh, kw, oh, ow, sh, sw, ph, pw, dh, dw, groups, dgroups, channels_last, has_mask;
};

// The index of one element of an image with `channels` channels of `area` pixels.
__device__ inline long long at(const Problem& p, int image, int channel, int pixel, int channels, int area) {
  return p.channels_last ? ((long long)image * area + pixel) * channels + channel
                         : ((long long)image * channels + channel) * area + pixel;
}

// The four pixels around one sampling position: `corner`, the one to its right, and the two below those.
// A pixel outside the image has no weight, and a pixel with no weight must not be read.
struct Sample {
  int corner;
  float weight[4];
};

// One pixel of the output.
struct alignas(16) Place {
  int image, pixel, row, column;
};

// `slot` counts the taps of all deformable groups.
__device__ inline Sample locate(const Problem& p, Place place, int slot) {
  const int taps = p.kh * p.kw, tap = slot % taps, slots = p.dgroups * taps, area = p.oh * p.ow;
  const T* const offset = p.offset + at(p, place.image, 2 * slot, place.pixel, 2 * slots, area);
  const float mask = p.has_mask ? widen(__ldg(p.mask + at(p, place.image, slot, place.pixel, slots, area))) : 1.f;
  const float y = place.row * p.sh - p.ph + tap / p.kw * p.dh + widen(__ldg(offset));
  const float x = place.column * p.sw - p.pw + tap % p.kw * p.dw + widen(__ldg(offset + (p.channels_last ? 1 : area)));
  const bool near = y > -1 && x > -1 && y < p.h && x < p.w;  // false for NaN, as in Paddle
  const int top = near ? floorf(y) : -2, left = near ? floorf(x) : -2;
  const float down = y - top, right = x - left;
  Sample s;
  s.corner = top * p.w + left;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = top + i / 2, column = left + i % 2;
    const bool inside = row >= 0 && row < p.h && column >= 0 && column < p.w;
    s.weight[i] = inside ? (i / 2 ? down : 1 - down) * (i % 2 ? right : 1 - right) * mask : 0.f;
  }
  return s;
}

// From sm_90 on, a kernel may start before the one ahead of it ends, and wait only where it needs its results.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Four neighbouring values in one store.
__device__ inline void store4(float* to, float4 v) { *reinterpret_cast<float4*>(to) = v; }
#if DTYPE != 0
__device__ inline void store4(T* to, float4 v) { *reinterpret_cast<uint2*>(to) = {pack(v.x, v.y), pack(v.z, v.w)}; }
#endif
