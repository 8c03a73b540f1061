// The TensorRT plugin for the op in op.cc.
#include <NvInferRuntime.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>

using namespace nvinfer1;

namespace example {

template <typename T>
__global__ void gate(T const* x, T const* gates, T* y, float slope, int64_t count) {
  int64_t const i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) y[i] = T(float(x[i]) / (1 + expf(-slope * float(gates[i]))));
}

class Gate : public IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime {
 public:
  explicit Gate(float slope) : slope(slope) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override { return new Gate(slope); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  char const* getPluginName() const noexcept override { return "Gate"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return 1; }
  PluginFieldCollection const* getFieldsToSerialize() noexcept override { return &saved; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, DataType const* inputs, int32_t) const noexcept override {
    outputs[0] = inputs[0];
    return 0;
  }
  int32_t getOutputShapes(DimsExprs const* inputs, int32_t, DimsExprs const*, int32_t, DimsExprs* outputs, int32_t,
                          IExprBuilder&) noexcept override {
    outputs[0] = inputs[0];
    return 0;
  }
  bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const* tensors, int32_t,
                                 int32_t) noexcept override {
    PluginTensorDesc const& asked = tensors[position].desc;
    return (asked.type == DataType::kFLOAT || asked.type == DataType::kHALF) && asked.type == tensors[0].desc.type &&
           asked.format == TensorFormat::kLINEAR;
  }
  int32_t configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*,
                          int32_t) noexcept override {
    return 0;
  }
  int32_t onShapeChange(PluginTensorDesc const* inputs, int32_t, PluginTensorDesc const*, int32_t) noexcept override {
    Dims const& x = inputs[0].dims;
    Dims const& gates = inputs[1].dims;
    return std::equal(x.d, x.d + x.nbDims, gates.d, gates.d + gates.nbDims) ? 0 : 1;
  }

  int32_t enqueue(PluginTensorDesc const* described, PluginTensorDesc const*, void const* const* inputs,
                  void* const* outputs, void*, cudaStream_t stream) noexcept override {
    int64_t count = 1;
    for (int axis = 0; axis < described[0].dims.nbDims; ++axis) count *= described[0].dims.d[axis];
    auto const launch = [&](auto* y) {
      using Pointer = decltype(y);
      gate<<<count / 256 + 1, 256, 0, stream>>>(Pointer(inputs[0]), Pointer(inputs[1]), y, slope, count);
    };
    if (described[0].type == DataType::kHALF)
      launch(static_cast<half*>(outputs[0]));
    else
      launch(static_cast<float*>(outputs[0]));
    return cudaGetLastError();
  }

 private:
  float slope;
  PluginField field{"slope", &slope, PluginFieldType::kFLOAT32, 1};
  PluginFieldCollection saved{1, &field};
};

class GateCreator : public IPluginCreatorV3One {
 public:
  char const* getPluginName() const noexcept override { return "Gate"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  PluginFieldCollection const* getFieldNames() noexcept override { return &names; }

  // A build and a load pass the same field.
  IPluginV3* createPlugin(char const*, PluginFieldCollection const* given, TensorRTPhase) noexcept override {
    for (int i = 0; i < given->nbFields; ++i) {
      PluginField const& each = given->fields[i];
      if (!std::strcmp(each.name, "slope") && each.type == PluginFieldType::kFLOAT32 && each.length == 1)
        return new Gate(*static_cast<float const*>(each.data));
    }
    return nullptr;
  }

 private:
  PluginField field{"slope", nullptr, PluginFieldType::kFLOAT32, 1};
  PluginFieldCollection names{1, &field};
};

}  // namespace example

extern "C" void setLoggerFinder(ILoggerFinder*) {}

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static IPluginCreatorInterface* const creators[] = {new example::GateCreator};
  count = 1;
  return creators;
}
