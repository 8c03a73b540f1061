// Types and helpers that all DCNv2 kernels share. DTYPE is 0 for fp32, 1 for fp16 and 2 for bf16.
// Conversions to and from fp32 are written in PTX, so that compiling needs no CUDA headers.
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
#if __CUDA_ARCH__ >= 800
  unsigned r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
#else
  return narrow(low) | unsigned(narrow(high)) << 16;
#endif
}
#else
using T = unsigned short;
__device__ inline float widen(T v) { return __uint_as_float(unsigned(v) << 16); }
#if __CUDA_ARCH__ >= 800
__device__ inline T narrow(float v) { T r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(v)); return r; }
__device__ inline unsigned pack(float low, float high) {
  unsigned r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
#else
// Before Ampere there is no instruction for this. Round to nearest, with ties to even.
__device__ inline T narrow(float v) {
  const unsigned bits = __float_as_uint(v);
  return v != v ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ inline unsigned pack(float low, float high) { return narrow(low) | unsigned(narrow(high)) << 16; }
#endif
#endif

// The kernels' parameter block. It must match `Arguments` in launch.py.
struct Problem {
  const T *x, *offset, *mask, *weight, *bias;  // mask and bias may be null
  T* y;
  int n, c, h, w;       // the shape of x
  int o;                // output channels
  int kh, kw;           // kernel size
  int oh, ow;           // output size
  int sh, sw;           // strides
  int ph, pw;           // paddings
  int dh, dw;           // dilations
  int groups, dgroups;  // groups and deformable groups
  int channels_last, has_mask;
};

// Returns the index of one element in a tensor with `channels` channels of `area` pixels, in the problem's layout.
__device__ inline long long element_index(const Problem& p, int image, int channel, int pixel, int channels, int area) {
  return p.channels_last ? ((long long)image * area + pixel) * channels + channel
                         : ((long long)image * channels + channel) * area + pixel;
}

// The four pixels around one sampling position, with their bilinear weights times the mask. In order, they are the
// pixel `corner`, the one to its right, and the two below those.
// A pixel outside the image has weight zero, and a pixel with weight zero must not be read.
struct Sample {
  int corner;
  float weight[4];
};

// The position of one output pixel. `pixel` is its index within the image.
struct alignas(16) Place {
  int image, pixel, row, column;
};

// Computes where the output pixel `place` samples the input for one tap (kernel position).
// `slot` numbers the taps of all deformable groups consecutively.
__device__ inline Sample locate(const Problem& p, Place place, int slot) {
  const int taps = p.kh * p.kw;
  const int tap = slot % taps;
  const int slots = p.dgroups * taps;
  const int area = p.oh * p.ow;
  const T* const offset = p.offset + element_index(p, place.image, 2 * slot, place.pixel, 2 * slots, area);
  const float mask =
      p.has_mask ? widen(__ldg(p.mask + element_index(p, place.image, slot, place.pixel, slots, area))) : 1.f;
  const float y = place.row * p.sh - p.ph + tap / p.kw * p.dh + widen(__ldg(offset));
  const float x = place.column * p.sw - p.pw + tap % p.kw * p.dw + widen(__ldg(offset + (p.channels_last ? 1 : area)));
  const bool touches_image = y > -1 && x > -1 && y < p.h && x < p.w;  // false for NaN, as in Paddle
  const int top = touches_image ? floorf(y) : -2;
  const int left = touches_image ? floorf(x) : -2;
  const float down = y - top;
  const float right = x - left;
  Sample s;
  s.corner = top * p.w + left;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = top + i / 2;
    const int column = left + i % 2;
    const bool inside = row >= 0 && row < p.h && column >= 0 && column < p.w;
    s.weight[i] = inside ? (i / 2 ? down : 1 - down) * (i % 2 ? right : 1 - right) * mask : 0.f;
  }
  return s;
}

// Programmatic dependent launch: from sm_90 on, a kernel may start before the previous one ends. It waits only at
// the point where it needs the previous kernel's results.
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

// Writes four neighbouring values with one store.
__device__ inline void store4(float* to, float4 v) { *reinterpret_cast<float4*>(to) = v; }
#if DTYPE != 0
__device__ inline void store4(T* to, float4 v) { *reinterpret_cast<uint2*>(to) = {pack(v.x, v.y), pack(v.z, v.w)}; }
#endif
