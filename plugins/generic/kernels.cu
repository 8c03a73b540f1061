// The kernels of the generic plugin's array functions. T is the element type of the tensors, and all arithmetic is in
// fp32. Each kernel computes `count` output elements that are independent of each other.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef long long Index;

// A kernel's integer (`whole`) and float (`real`) parameters. It must match `Numbers` in plugin.py.
struct Numbers {
  Index whole[16];
  float real[64];
};

// A grid-stride loop over the kernel's `count` elements.
#define FOR_EACH_ELEMENT(i) \
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Index(gridDim.x) * blockDim.x)

// Removes the innermost axis from a flat index, and returns the position along that axis.
__device__ inline Index pop_axis(Index& flat, Index extent) {
  const Index position = flat % extent;
  flat /= extent;
  return position;
}

// whole[0..2]  the input's depth, height and width
// whole[3..5]  the output's depth, height and width
// whole[6..8]  the padding before each of those axes
// whole[9]     the number of elements inside those axes: the channels in NDHWC, and otherwise 1
// whole[10]    the mode
// real[0]      the value of constant padding
extern "C" __global__ void pad3d(Index count, Numbers n, const T* x, T* y) {
  enum { CONSTANT, REFLECT, REPLICATE, CIRCULAR };
  const Index mode = n.whole[10];
  FOR_EACH_ELEMENT(i) {
    Index rest = i;
    Index from = pop_axis(rest, n.whole[9]);
    Index stride = n.whole[9];
    bool inside = true;
    for (int axis = 2; axis >= 0; --axis) {
      const Index size = n.whole[axis];
      Index at = pop_axis(rest, n.whole[3 + axis]) - n.whole[6 + axis];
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

// An index outside the tensor gives zero.
// whole[0]    the number of coordinates in an index
// whole[1]    the number of elements that one index selects
// whole[2]    whether the indices are int64 instead of int32
// whole[3..]  the extents of the indexed axes
extern "C" __global__ void gather_nd(Index count, Numbers n, const T* x, const void* index, T* y) {
  const Index depth = n.whole[0];
  const Index inner = n.whole[1];
  FOR_EACH_ELEMENT(i) {
    Index from = 0;
    bool inside = true;
    for (int axis = 0; axis < depth; ++axis) {
      const Index index_offset = i / inner * depth + axis;
      const Index size = n.whole[3 + axis];
      const Index at =
          n.whole[2] ? static_cast<const Index*>(index)[index_offset] : static_cast<const int*>(index)[index_offset];
      inside = inside && -size <= at && at < size;
      from = inside ? from * size + (at < 0 ? at + size : at) : 0;
    }
    y[i] = inside ? x[from * inner + i % inner] : T(0.0f);
  }
}

// The parameters are (height, width) pairs.
// whole[0..1]    the image size
// whole[2..3]    the number of windows
// whole[4..5]    the kernel size
// whole[6..7]    the strides
// whole[8..9]    the padding before the image
// whole[10..11]  the dilations
extern "C" __global__ void unfold(Index count, Numbers n, const T* x, T* y) {
  const Index height = n.whole[0];
  const Index width = n.whole[1];
  FOR_EACH_ELEMENT(i) {
    Index plane = i;
    Index column = pop_axis(plane, n.whole[3]) * n.whole[7] - n.whole[9];
    Index row = pop_axis(plane, n.whole[2]) * n.whole[6] - n.whole[8];
    column += pop_axis(plane, n.whole[5]) * n.whole[11];
    row += pop_axis(plane, n.whole[4]) * n.whole[10];
    const bool inside = 0 <= row && row < height && 0 <= column && column < width;
    y[i] = inside ? x[(plane * height + row) * width + column] : T(0.0f);
  }
}

// Converts a grid coordinate in [-1, 1] to a position in pixels, and applies the padding mode.
__device__ inline float to_pixels(float coordinate, Index size, Index padding, bool align_corners) {
  enum { ZEROS, BORDER, REFLECTION };
  const float low = align_corners ? 0.0f : -0.5f;
  const float span = align_corners ? size - 1 : size;
  float position = (coordinate + 1) * 0.5f * span;
  if (padding == REFLECTION && span > 0) {
    position = fmodf(fabsf(position), 2 * span);
    position = fminf(position, 2 * span - position);
  }
  // With zero padding, the clamp only keeps a distant position within the range of an integer.
  return padding == ZEROS ? fminf(fmaxf(position + low, -2), size + 1)
                          : fminf(fmaxf(position + low, 0), size - 1);
}

// whole[0..2]  the input's channels, height and width
// whole[3]     the number of points in one image's grid
// whole[4]     whether the mode is nearest instead of bilinear
// whole[5]     the padding mode
// whole[6]     whether the corners are aligned
extern "C" __global__ void grid_sample(Index count, Numbers n, const T* x, const T* grid, T* y) {
  const Index height = n.whole[1];
  const Index width = n.whole[2];
  const Index points = n.whole[3];
  FOR_EACH_ELEMENT(i) {
    const Index plane = i / points;
    const T* point = grid + 2 * (plane / n.whole[0] * points + i % points);
    float column = to_pixels(float(point[0]), width, n.whole[5], n.whole[6]);
    float row = to_pixels(float(point[1]), height, n.whole[5], n.whole[6]);
    if (n.whole[4]) {
      column = rintf(column);
      row = rintf(row);
    }
    float sum = 0;
    for (int corner = 0; corner < 4; ++corner) {
      const Index r = Index(floorf(row)) + corner / 2;
      const Index c = Index(floorf(column)) + corner % 2;
      const float weight = (1 - fabsf(row - r)) * (1 - fabsf(column - c));
      if (weight > 0 && 0 <= r && r < height && 0 <= c && c < width) {
        sum += weight * float(x[(plane * height + r) * width + c]);
      }
    }
    y[i] = T(sum);
  }
}

__device__ inline float sigmoid(T logit) { return 1 / (1 + expf(-float(logit))); }

// Each box has eight elements, which share out its classes. The first of them also writes the box.
// whole[0..1]  the feature map's height and width
// whole[2]     the number of anchors
// whole[3]     the number of classes
// whole[4]     whether to clip boxes to the image
// whole[5]     whether the head is IoU-aware
// real[0]      the confidence threshold
// real[1]      the scale of the box centres (scale_x_y)
// real[2]      the exponent of the IoU in the confidence (iou_aware_factor)
// real[3]      the downsample ratio
// real[4..]    the width and height of each anchor
extern "C" __global__ void yolo_box(Index count, Numbers n, const T* x, const int* sizes, T* boxes, T* scores) {
  const Index cells = n.whole[0] * n.whole[1];
  const Index anchors = n.whole[2];
  const Index classes = n.whole[3];
  const Index iou_channels = anchors * n.whole[5];
  FOR_EACH_ELEMENT(i) {
    Index image = i;
    const Index first_label = pop_axis(image, 8);
    const Index box = image;
    const Index cell = pop_axis(image, cells);
    const Index anchor = pop_axis(image, anchors);
    const T* maps = x + image * (iou_channels + anchors * (5 + classes)) * cells + cell;
    const T* fields = maps + (iou_channels + anchor * (5 + classes)) * cells;
    float confidence = sigmoid(fields[4 * cells]);
    if (iou_channels) confidence = powf(confidence, 1 - n.real[2]) * powf(sigmoid(maps[anchor * cells]), n.real[2]);
    const bool is_confident = confidence >= n.real[0];
#pragma unroll 5
    for (Index label = first_label; label < classes; label += 8)
      scores[box * classes + label] = T(is_confident ? confidence * sigmoid(fields[(5 + label) * cells]) : 0.0f);
    for (int axis = 0; axis < 2 && first_label == 0; ++axis) {  // x, then y
      const float pixels = sizes[2 * image + 1 - axis];
      const float per_cell = pixels / n.whole[1 - axis];
      const float corner = axis ? cell / n.whole[1] : cell % n.whole[1];
      const float centre = (corner + sigmoid(fields[axis * cells]) * n.real[1] - (n.real[1] - 1) / 2) * per_cell;
      const float half =
          expf(float(fields[(2 + axis) * cells])) * n.real[4 + 2 * anchor + axis] / (2 * n.real[3]) * per_cell;
      const float low = centre - half;
      const float high = centre + half;
      boxes[box * 4 + axis] = T(!is_confident ? 0.0f : n.whole[4] ? fmaxf(low, 0) : low);
      boxes[box * 4 + axis + 2] = T(!is_confident ? 0.0f : n.whole[4] ? fminf(high, pixels - 1) : high);
    }
  }
}
