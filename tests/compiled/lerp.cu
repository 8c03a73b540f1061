// Paddle's lerp as an IPluginV3 and as an IPluginV2DynamicExt. The field `fault` names a defect to have, if any.
#include <NvInferRuntime.h>
#include <cuda_fp16.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

using namespace nvinfer1;

namespace lerp {

template <typename T>
__global__ void kernel(T const* x, T const* y, T* out, float share, int64_t count) {
  int64_t const i = blockIdx.x * 256 + threadIdx.x;
  if (i < count) out[i] = T(float(x[i]) + share * (float(y[i]) - float(x[i])));
}

int64_t count_of(Dims const& shape) {
  int64_t count = 1;
  for (int axis = 0; axis < shape.nbDims; ++axis) count *= shape.d[axis];
  return count;
}

// What both interfaces share.
struct Core {
  struct Saved {
    float share;
    int32_t version;
    char fault[32];
  } saved = {0, 1, {}};
  bool was_loaded = false;
  int64_t first_count = 0;

  bool has(char const* fault) const { return !std::strncmp(saved.fault, fault, sizeof saved.fault); }

  bool read(PluginFieldCollection const* fields) {
    for (int i = 0; i < fields->nbFields; ++i) {
      PluginField const& field = fields->fields[i];
      if (!std::strcmp(field.name, "share")) saved.share = *static_cast<float const*>(field.data);
      if (!std::strcmp(field.name, "fault")) std::strncpy(saved.fault, static_cast<char const*>(field.data), 31);
    }
    if (has("needs_cuda") && cudaFree(nullptr)) {
      std::fprintf(stderr, "%s\n", cudaGetErrorString(cudaGetLastError()));
      std::abort();
    }
    return true;
  }

  bool load(void const* data, size_t size) {
    std::memcpy(&saved, data, std::min(size, sizeof saved));
    if (size != sizeof saved && has("asserts")) std::abort();
    if (size != sizeof saved && !has("reads_past")) return false;
    if (has("cursor")) std::memcpy(&saved.share, &saved.version, 4);
    was_loaded = true;
    return !(has("second_load") && saved.version != 1);
  }

  Saved to_save() const {
    Saved copy = saved;
    if (has("second_load") && was_loaded) copy.version = 2;
    return copy;
  }

  Core copy() const {
    while (has("hangs")) sleep(1);
    Core other = *this;
    if (has("clone") && was_loaded) other.saved.share = 0;
    return other;
  }

  char const* version() const { return has("unregistered") ? "2" : "1"; }
  DataType output_type(DataType input) const { return has("stored_dtype") ? DataType::kFLOAT : input; }

  bool supports(int position, PluginTensorDesc const& asked, DataType first) const {
    bool const is_float = asked.type == DataType::kFLOAT || (asked.type == DataType::kHALF && !has("only_fp32"));
    bool const is_free = position == 2 && has("free_output");
    return is_float && asked.format == TensorFormat::kLINEAR && (asked.type == first || is_free);
  }

  // Its extents are those of x, through every operation that a builder has.
  DimsExprs shape(DimsExprs x, IExprBuilder& builder) const {
    auto const apply = [&](DimensionOperation kind, IDimensionExpr const* a, int64_t b) {
      return builder.operation(kind, *a, *builder.constant(b));
    };
    using Op = DimensionOperation;
    for (int axis = 0; axis < x.nbDims; ++axis) {
      auto const* tripled = apply(Op::kPROD, x.d[axis], 3);
      auto const* down = apply(Op::kFLOOR_DIV, apply(Op::kSUM, tripled, 2), 3);
      auto const* up = apply(Op::kCEIL_DIV, apply(Op::kSUB, apply(Op::kPROD, down, 3), 2), 3);
      auto const* one = apply(Op::kEQUAL, apply(Op::kLESS, up, 1000), 1);
      x.d[axis] = builder.operation(Op::kPROD, *apply(Op::kMIN, apply(Op::kMAX, up, 1), 999), *one);
    }
    if (has("constant_value")) x.d[0] = builder.constant(x.d[0]->getConstantValue());
    return x;
  }

  bool fits(PluginTensorDesc const* inputs) const {
    return has("any_shapes") || count_of(inputs[0].dims) == count_of(inputs[1].dims);
  }

  int run(PluginTensorDesc const* described, void const* const* in, void* out, cudaStream_t stream) {
    int64_t count = count_of(described[0].dims);
    if (!first_count) first_count = count;
    if (has("shape_state")) count = std::min(count, first_count);
    if (has("stream")) stream = nullptr;
    float const share = saved.share;
    auto const *x = static_cast<float const*>(in[0]), *y = static_cast<float const*>(in[1]);
    if (has("on_host")) {
      for (int64_t i = 0; i < count; ++i) static_cast<float*>(out)[i] = x[i] + share * (y[i] - x[i]);
    } else if (described[0].type == DataType::kHALF) {
      kernel<<<count / 256 + 1, 256, 0, stream>>>((half const*)x, (half const*)y, (half*)out, share, count);
    } else {
      kernel<<<count / 256 + 1, 256, 0, stream>>>(x, y, (float*)out, share, count);
    }
    return 0;
  }
};

PluginField const kFields[] = {{"share", nullptr, PluginFieldType::kFLOAT32, 1}, {"fault", nullptr, PluginFieldType::kCHAR, 1}};
PluginFieldCollection const kFieldNames = {2, kFields};

struct V3 : IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime {
  Core core;
  Core::Saved saved;
  PluginField field{"saved", &saved, PluginFieldType::kUNKNOWN, sizeof saved};
  PluginFieldCollection collection{1, &field};

  explicit V3(Core const& core) : core(core) {}
  // A loaded plugin need not have the build capability.
  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return core.was_loaded ? nullptr : static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override { return new V3(core.copy()); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
    if (core.has("attaches_itself")) return this;
    return clone();
  }
  char const* getPluginName() const noexcept override { return "Lerp3"; }
  char const* getPluginVersion() const noexcept override { return core.version(); }
  char const* getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return 1; }
  PluginFieldCollection const* getFieldsToSerialize() noexcept override {
    saved = core.to_save();
    return &collection;
  }
  int32_t getOutputDataTypes(DataType* out, int32_t, DataType const* in, int32_t) const noexcept override {
    out[0] = core.output_type(in[0]);
    return 0;
  }
  int32_t getOutputShapes(DimsExprs const* in, int32_t, DimsExprs const*, int32_t, DimsExprs* out, int32_t,
                          IExprBuilder& builder) noexcept override {
    out[0] = core.shape(in[0], builder);
    return 0;
  }
  bool supportsFormatCombination(int32_t at, DynamicPluginTensorDesc const* all, int32_t, int32_t) noexcept override {
    return core.supports(at, all[at].desc, all[0].desc.type);
  }
  int32_t configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*, int32_t) noexcept override {
    return 0;
  }
  size_t getWorkspaceSize(DynamicPluginTensorDesc const* in, int32_t, DynamicPluginTensorDesc const*, int32_t) const noexcept override {
    return count_of(core.has("workspace") ? in[0].desc.dims : in[0].max);
  }
  int32_t onShapeChange(PluginTensorDesc const* in, int32_t, PluginTensorDesc const*, int32_t) noexcept override {
    return !core.fits(in);
  }
  int32_t enqueue(PluginTensorDesc const* described, PluginTensorDesc const*, void const* const* in, void* const* out,
                  void*, cudaStream_t stream) noexcept override {
    return core.run(described, in, out[0], stream);
  }
};

struct V3Creator : IPluginCreatorV3One {
  char const* getPluginName() const noexcept override { return "Lerp3"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  PluginFieldCollection const* getFieldNames() noexcept override { return &kFieldNames; }
  IPluginV3* createPlugin(char const*, PluginFieldCollection const* given, TensorRTPhase phase) noexcept override {
    Core core;
    PluginField const& first = given->fields[0];
    return (phase == TensorRTPhase::kBUILD ? core.read(given) : core.load(first.data, first.length)) ? new V3(core) : nullptr;
  }
};

struct V2 : IPluginV2DynamicExt {
  Core core;
  std::string space;

  explicit V2(Core const& core) : core(core) {}
  IPluginV2DynamicExt* clone() const noexcept override { return new V2(core.copy()); }
  char const* getPluginType() const noexcept override { return "Lerp2"; }
  char const* getPluginVersion() const noexcept override { return core.version(); }
  void setPluginNamespace(char const* given) noexcept override { space = given; }
  char const* getPluginNamespace() const noexcept override { return space.c_str(); }
  int32_t getNbOutputs() const noexcept override { return 1; }
  int32_t initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }
  size_t getSerializationSize() const noexcept override { return sizeof core.saved - 4 * core.has("short_size"); }
  void serialize(void* buffer) const noexcept override {
    Core::Saved const saved = core.to_save();
    std::memcpy(buffer, &saved, sizeof saved);
  }
  DataType getOutputDataType(int32_t, DataType const* in, int32_t) const noexcept override { return core.output_type(in[0]); }
  DimsExprs getOutputDimensions(int32_t, DimsExprs const* in, int32_t, IExprBuilder& builder) noexcept override {
    return core.shape(in[0], builder);
  }
  bool supportsFormatCombination(int32_t at, PluginTensorDesc const* all, int32_t, int32_t) noexcept override {
    return core.supports(at, all[at], all[0].type);
  }
  void configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*, int32_t) noexcept override {}
  size_t getWorkspaceSize(PluginTensorDesc const* in, int32_t, PluginTensorDesc const*, int32_t) const noexcept override {
    return count_of(in[0].dims);
  }
  int32_t enqueue(PluginTensorDesc const* described, PluginTensorDesc const*, void const* const* in, void* const* out,
                  void*, cudaStream_t stream) noexcept override {
    return core.fits(described) ? core.run(described, in, out[0], stream) : 1;
  }
};

struct V2Creator : IPluginCreator {
  std::string space;
  char const* getPluginName() const noexcept override { return "Lerp2"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  void setPluginNamespace(char const* given) noexcept override { space = given; }
  char const* getPluginNamespace() const noexcept override { return space.c_str(); }
  PluginFieldCollection const* getFieldNames() noexcept override { return &kFieldNames; }
  IPluginV2* createPlugin(char const*, PluginFieldCollection const* given) noexcept override {
    Core core;
    return core.read(given) ? new V2(core) : nullptr;
  }
  IPluginV2* deserializePlugin(char const*, void const* data, size_t size) noexcept override {
    Core core;
    return core.load(data, size) ? new V2(core) : nullptr;
  }
};

REGISTER_TENSORRT_PLUGIN(V3Creator);
REGISTER_TENSORRT_PLUGIN(V2Creator);

}  // namespace lerp
