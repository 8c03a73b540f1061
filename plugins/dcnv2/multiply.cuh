// Multiplies a tile of filters by a tile of samples, both in shared memory, into fp32 sums.
//
// Each row of a tile holds 128 bytes of terms as eight 16-byte pieces, and piece i of row r is stored at position
// i ^ (r % 8). This is Hopper's 128-byte swizzle. It also keeps all the other accesses free of bank conflicts.
//
// A warpgroup computes SLABS slabs of 64 filters for PIXELS pixels. There are four implementations, which UNIT
// selects. In all of them, a thread's sums[s][i] belongs to the filter first_filter() + 64 * s + 8 * (i / 2 % 2) and
// the pixel first_pixel() + 8 * (i / 4) + i % 2.
#pragma once
#include "common.cuh"

#define UNIT_FMA 0    // true fp32
#define UNIT_MMA 1    // tensor cores, from sm_80 on
#define UNIT_WGMMA 2  // Hopper's asynchronous tensor cores
#define UNIT_SPLIT 3  // true fp32 from three TF32 products on those

#if DTYPE == 0
#define OPERANDS "k8.f32.tf32.tf32"
#define MMA "m16n8k8.row.col.f32.tf32.tf32.f32"
#define TRANSPOSES ""
#elif DTYPE == 1
#define OPERANDS "k16.f32.f16.f16"
#define MMA "m16n8k16.row.col.f32.f16.f16.f32"
#define TRANSPOSES ", 0, 0"
#else
#define OPERANDS "k16.f32.bf16.bf16"
#define MMA "m16n8k16.row.col.f32.bf16.bf16.f32"
#define TRANSPOSES ", 0, 0"
#endif

using Sums = float[SLABS][PIXELS / 2];

#if UNIT == UNIT_FMA
// A 16-byte load from shared memory takes half the time when each lane shares its address with lane ^ 1 or lane ^ 2.
__device__ inline int first_filter() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 8 * 2 + threadIdx.x % 2; }
__device__ inline int first_pixel() { return threadIdx.x & 6; }
#else
__device__ inline int first_filter() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }
__device__ inline int first_pixel() { return threadIdx.x % 4 * 2; }
#endif

// Returns the byte offset of piece `index` of a row within a swizzled tile.
__device__ inline int piece_offset(int row, int index) { return row * 128 + (index ^ row % 8) * 16; }
__device__ inline unsigned shared_address(const char* shared) { return __cvta_generic_to_shared(shared); }

__device__ inline uint4 load_matrices(const char* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

// Returns this thread's part of a slab of filters, for the terms in two pieces, as the tensor cores take it.
__device__ inline uint4 load_filters(const char* slab, int piece) {
  const int lane = threadIdx.x % 32;
  return load_matrices(slab + piece_offset(threadIdx.x / 32 % 4 * 16 + lane % 16, piece + lane / 16));
}

#if UNIT >= UNIT_WGMMA

// An asm statement cannot loop over its operands, so tiling.py writes them out in SUM_NAMES and SUM_OPERANDS.
#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#define WGMMA "wgmma.mma_async.sync.aligned.m64n" TEXT(PIXELS) OPERANDS " " SUM_NAMES ", 1, 1, 1" TRANSPOSES ";"

// Returns wgmma's matrix descriptor for a swizzled tile in shared memory.
__device__ inline unsigned long long descriptor(const char* tile) {
  return shared_address(tile) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

// Makes earlier writes to shared memory visible to wgmma, which reads asynchronously.
__device__ inline void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#if UNIT == UNIT_WGMMA

__device__ inline void multiply(Sums& sums, const char* filters, const char* samples) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; ++step)
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      asm volatile(WGMMA
                   : SUM_OPERANDS(sums[slab])
                   : "l"(descriptor(filters) + slab * 512 + step * 2), "l"(descriptor(samples) + step * 2));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void finish_multiplying(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // The empty asm keeps the compiler from moving any use of the sums above the wait.
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) asm volatile("" : SUM_OPERANDS(sums[slab])::"memory");
}

#else

// Four fp32 values, each as the sum of its nearest TF32 value and the rest.
struct Split {
  uint4 high, low;

  __device__ explicit Split(uint4 v) {
    split(v.x, high.x, low.x);
    split(v.y, high.y, low.y);
    split(v.z, high.z, low.z);
    split(v.w, high.w, low.w);
  }
  // An infinity goes into the low part. That meets only the other operand's high part, and so makes no NaN.
  __device__ static void split(unsigned bits, unsigned& high, unsigned& low) {
    high = fabsf(__uint_as_float(bits)) < 3.4e38f ? bits + 0x1000 & 0xffffe000 : 0;
    low = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high));
  }
};

// The samples' low parts are in a second tile after the first. The product of two low parts is below fp32's rounding.
// Tensor cores round their sums toward zero, so they add up only one step's products, the small ones first.
__device__ inline void multiply(Sums& sums, const char* filters, const char* samples) {
  const unsigned long long high = descriptor(samples), low = descriptor(samples + PIXELS * ALONG * 128);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    const auto part = [&](int step) { return Split(load_filters(filters + slab * 8192, 2 * step)); };
    Split parts[] = {part(0), part(1), part(2), part(3)};
    float products[PIXELS / 2] = {};
    const auto add = [&](uint4 a, unsigned long long b) {
      asm volatile(WGMMA : SUM_OPERANDS(products) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
    };
    // These empty statements keep the compiler from computing an operand after the fence.
    const auto settle = [](uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory"); };
#pragma unroll
    for (Split& each : parts) settle(each.high), settle(each.low);
    asm volatile("wgmma.fence.sync.aligned;" : SUM_OPERANDS(products)::"memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) add(parts[step].low, high + step * 2), add(parts[step].high, low + step * 2);
#pragma unroll
    for (int step = 0; step < 4; ++step) add(parts[step].high, high + step * 2);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : SUM_OPERANDS(products)::"memory");
#pragma unroll
    for (int i = 0; i < PIXELS / 2; ++i) sums[slab][i] += products[i];
  }
}

__device__ inline void finish_multiplying(Sums&) {}

#endif
#else

__device__ inline void finish_multiplying(Sums&) {}
__device__ inline void publish_tiles() {}

#if UNIT == UNIT_MMA

__device__ inline void mma(float* sums, uint4 a, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ inline void multiply(Sums& sums, const char* filters, const char* samples) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int start = 0; start < 8; start += 4) {
    uint4 a[SLABS][2];
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) a[i / 2][i % 2] = load_filters(filters + i / 2 * 8192, start + i % 2 * 2);
#pragma unroll
    for (int column = 0; column < PIXELS / 8; ++column) {
      const uint4 b = load_matrices(samples + column * 1024 + piece_offset(lane % 8, start + lane / 8));
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        mma(sums[slab] + 4 * column, a[slab][0], b.x, b.y);
        mma(sums[slab] + 4 * column, a[slab][1], b.z, b.w);
      }
    }
  }
}

#else

__device__ inline void load_piece(float* to, const char* from) {
  const float4 v = *reinterpret_cast<const float4*>(from);
  to[0] = v.x;
  to[1] = v.y;
  to[2] = v.z;
  to[3] = v.w;
}

__device__ inline void multiply(Sums& sums, const char* filters, const char* samples) {
  const int filter = first_filter();
  const int pixel = first_pixel();
#pragma unroll 2
  for (int index = 0; index < 8; ++index) {
    float a[2 * SLABS][4], b[2][4];
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i)
      load_piece(a[i], filters + i / 2 * 8192 + i % 2 * 1024 + piece_offset(filter, index));
#pragma unroll
    for (int column = 0; column < PIXELS / 8; ++column) {
      for (int j = 0; j < 2; ++j) load_piece(b[j], samples + column * 1024 + piece_offset(pixel + j, index));
#pragma unroll
      for (int k = 0; k < 4; ++k)
#pragma unroll
        for (int n = 0; n < 4 * SLABS; ++n) {
          // The order is serpentine, so that each product shares an operand with the previous one.
          const int j = n / (2 * SLABS);
          const int i = j ? 4 * SLABS - 1 - n : n;
          sums[i / 2][column * 4 + i % 2 * 2 + j] += a[i][k] * b[j][k];
        }
    }
  }
}

#endif
#endif
