// The kernels of the generic plugin's array functions. T is the tensors' type; all arithmetic is in fp32.
// Each computes `count` elements, and no element depends on another.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef long long Index;

struct Numbers {
  Index whole[16];
  float real[64];
};

#define EACH(i) \
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Index(gridDim.x) * blockDim.x)

// Takes the position along the innermost axis off a flat index.
__device__ inline Index take(Index& flat, Index extent) {
  const Index position = flat % extent;
  flat /= extent;
  return position;
}

// whole: the input's depth, height and width; the output's; the padding before each; the extent inside them; the mode.
extern "C" __global__ void pad3d(Index count, Numbers n, const T* x, T* y) {
  enum { CONSTANT, REFLECT, REPLICATE, CIRCULAR };
  const Index mode = n.whole[10];
  EACH(i) {
    Index rest = i, from = take(rest, n.whole[9]), stride = n.whole[9];
    bool inside = true;
    for (int axis = 2; axis >= 0; --axis) {
      const Index size = n.whole[axis];
      Index at = take(rest, n.whole[3 + axis]) - n.whole[6 + axis];
      if (mode == REFLECT) at = at < 0 ? -at : at >= size ? 2 * (size - 1) - at : at;
      if (mode == REPLICATE) at = at < 0 ? 0 : at >= size ? size - 1 : at;
      if (mode == CIRCULAR) at = (at % size + size) % size;
      inside = inside && 0 <= at && at < size;
      from += at * stride;
      stride *= size;
    }
    y[i] = inside ? x[from + rest * stride] : T(n.real[0]);
  }
}

// whole: the length of an index; the elements that one picks; whether indices are int64; the extents that they address.
// An index outside the tensor gives zero.
extern "C" __global__ void gather_nd(Index count, Numbers n, const T* x, const void* index, T* y) {
  const Index depth = n.whole[0], inner = n.whole[1];
  EACH(i) {
    Index from = 0;
    bool inside = true;
    for (int axis = 0; axis < depth; ++axis) {
      const Index place = i / inner * depth + axis, size = n.whole[3 + axis];
      const Index at = n.whole[2] ? static_cast<const Index*>(index)[place] : static_cast<const int*>(index)[place];
      inside = inside && -size <= at && at < size;
      from = inside ? from * size + (at < 0 ? at + size : at) : 0;
    }
    y[i] = inside ? x[from * inner + i % inner] : T(0.0f);
  }
}

// whole, in pairs of height and width: the image, the windows, the kernel, strides, padding before, and dilations.
extern "C" __global__ void unfold(Index count, Numbers n, const T* x, T* y) {
  const Index height = n.whole[0], width = n.whole[1];
  EACH(i) {
    Index plane = i;
    Index column = take(plane, n.whole[3]) * n.whole[7] - n.whole[9];
    Index row = take(plane, n.whole[2]) * n.whole[6] - n.whole[8];
    column += take(plane, n.whole[5]) * n.whole[11];
    row += take(plane, n.whole[4]) * n.whole[10];
    const bool inside = 0 <= row && row < height && 0 <= column && column < width;
    y[i] = inside ? x[(plane * height + row) * width + column] : T(0.0f);
  }
}

// From a grid's -1..1 to pixels.
__device__ inline float locate(float unit, Index size, Index padding, bool corners) {
  enum { ZEROS, BORDER, REFLECTION };
  const float low = corners ? 0.0f : -0.5f, span = corners ? size - 1 : size;
  float along = (unit + 1) * 0.5f * span;
  if (padding == REFLECTION && span > 0) {
    along = fmodf(fabsf(along), 2 * span);
    along = fminf(along, 2 * span - along);
  }
  // With zeros, the clamp only keeps a far position within the range of an integer.
  return padding == ZEROS ? fminf(fmaxf(along + low, -2), size + 1) : fminf(fmaxf(along + low, 0), size - 1);
}

// whole: channels, height, width, the points of one grid, whether nearest, the padding, whether corners are aligned.
extern "C" __global__ void grid_sample(Index count, Numbers n, const T* x, const T* grid, T* y) {
  const Index height = n.whole[1], width = n.whole[2], points = n.whole[3];
  EACH(i) {
    const Index plane = i / points;
    const T* point = grid + 2 * (plane / n.whole[0] * points + i % points);
    float column = locate(float(point[0]), width, n.whole[5], n.whole[6]);
    float row = locate(float(point[1]), height, n.whole[5], n.whole[6]);
    if (n.whole[4]) column = rintf(column), row = rintf(row);
    float sum = 0;
    for (int corner = 0; corner < 4; ++corner) {
      const Index r = Index(floorf(row)) + corner / 2, c = Index(floorf(column)) + corner % 2;
      const float weight = (1 - fabsf(row - r)) * (1 - fabsf(column - c));
      if (weight > 0 && 0 <= r && r < height && 0 <= c && c < width) {
        sum += weight * float(x[(plane * height + r) * width + c]);
      }
    }
    y[i] = T(sum);
  }
}

__device__ inline float sigmoid(T logit) { return 1 / (1 + expf(-float(logit))); }

// An element is one class of one box, and the first class also writes the box.
// whole: height, width, anchors, classes, whether to clip, whether IoU-aware.
// real: the threshold, the scale of centres, the IoU's share, the downsampling, then each anchor's width and height.
extern "C" __global__ void yolo_box(Index count, Numbers n, const T* x, const int* sizes, T* boxes, T* scores) {
  const Index cells = n.whole[0] * n.whole[1], anchors = n.whole[2], classes = n.whole[3], ious = anchors * n.whole[5];
  EACH(i) {
    Index image = i;
    const Index label = take(image, classes), cell = take(image, cells), anchor = take(image, anchors);
    const T* maps = x + image * (ious + anchors * (5 + classes)) * cells + cell;
    const T* fields = maps + (ious + anchor * (5 + classes)) * cells;
    float confidence = sigmoid(fields[4 * cells]);
    if (ious) confidence = powf(confidence, 1 - n.real[2]) * powf(sigmoid(maps[anchor * cells]), n.real[2]);
    const bool kept = confidence >= n.real[0];
    scores[i] = T(kept ? confidence * sigmoid(fields[(5 + label) * cells]) : 0.0f);
    for (int axis = 0; axis < 2 && label == 0; ++axis) {  // x, then y
      const float pixels = sizes[2 * image + 1 - axis], per_cell = pixels / n.whole[1 - axis];
      const float corner = axis ? cell / n.whole[1] : cell % n.whole[1];
      const float centre = (corner + sigmoid(fields[axis * cells]) * n.real[1] - (n.real[1] - 1) / 2) * per_cell;
      const float half = expf(float(fields[(2 + axis) * cells])) * n.real[4 + 2 * anchor + axis] / (2 * n.real[3]) * per_cell;
      const float low = centre - half, high = centre + half;
      boxes[i / classes * 4 + axis] = T(!kept ? 0.0f : n.whole[4] ? fmaxf(low, 0) : low);
      boxes[i / classes * 4 + axis + 2] = T(!kept ? 0.0f : n.whole[4] ? fminf(high, pixels - 1) : high);
    }
  }
}
