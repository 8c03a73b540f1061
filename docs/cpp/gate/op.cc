// A Paddle custom op: y = x * sigmoid(slope * gate). Its CPU kernel is the reference.
#include <cmath>

#include "paddle/extension.h"

std::vector<paddle::Tensor> Gate(const paddle::Tensor& x, const paddle::Tensor& gate, float slope) {
  PD_CHECK(x.shape() == gate.shape(), "x and gate differ in shape");
  paddle::Tensor y = paddle::empty_like(x);
  PD_DISPATCH_FLOATING_TYPES(x.type(), "gate", ([&] {
    for (int64_t i = 0; i < x.numel(); ++i)
      y.data<data_t>()[i] = x.data<data_t>()[i] / (1 + std::exp(-slope * gate.data<data_t>()[i]));
  }));
  return {y};
}

std::vector<std::vector<int64_t>> GateShape(const std::vector<int64_t>& x, const std::vector<int64_t>&, float) {
  return {x};
}

std::vector<paddle::DataType> GateDtype(paddle::DataType x, paddle::DataType) { return {x}; }

PD_BUILD_OP(gate)
    .Inputs({"X", "Gate"})
    .Outputs({"Y"})
    .Attrs({"slope: float"})
    .SetKernelFn(PD_KERNEL(Gate))
    .SetInferShapeFn(PD_INFER_SHAPE(GateShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(GateDtype));
