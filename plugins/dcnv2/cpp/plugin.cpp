// The DCNv2 plugin as an IPluginV3. It has the name, the inputs, the fields and the payload of the one in plugin.py.
#include <NvInferRuntime.h>

#include "driver.h"

namespace dcnv2 {
namespace {
using namespace nvinfer1;

ILoggerFinder* logger_finder = nullptr;

// Returns 0 if `work` succeeds. Otherwise logs the cause, and returns 1.
template <typename Work>
int32_t status_of(Work work) noexcept {
  try {
    work();
    return 0;
  } catch (std::exception const& error) {
    std::string const message = std::string("DCNv2: ") + error.what();
    if (ILogger* const logger = logger_finder ? logger_finder->findLogger() : nullptr)
      logger->log(ILogger::Severity::kERROR, message.c_str());
    else
      std::fprintf(stderr, "%s\n", message.c_str());
    return 1;
  }
}

class Plugin : public IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime {
 public:
  explicit Plugin(Settings const& settings) : settings(settings), saved(payload::seal(settings)) { settings.check(); }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override { return new Plugin(settings); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  char const* getPluginName() const noexcept override { return "DCNv2"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return 1; }

  PluginFieldCollection const* getFieldsToSerialize() noexcept override {
    field = PluginField("payload", saved.data(), PluginFieldType::kINT8, saved.size());
    collection = {1, &field};
    return &collection;
  }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, DataType const* inputs, int32_t) const noexcept override {
    outputs[0] = inputs[0];
    return 0;
  }

  bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const* tensors, int32_t,
                                 int32_t) noexcept override {
    PluginTensorDesc const& asked = tensors[position].desc;
    bool const is_float = asked.type == DataType::kFLOAT || asked.type == DataType::kHALF || asked.type == DataType::kBF16;
    return is_float && asked.format == TensorFormat::kLINEAR && asked.type == tensors[0].desc.type;
  }

  int32_t getOutputShapes(DimsExprs const* inputs, int32_t count, DimsExprs const*, int32_t, DimsExprs* outputs,
                          int32_t, IExprBuilder& builder) noexcept override {
    return status_of([&] {
      check_count(count);
      DimsExprs const& x = inputs[0];
      DimsExprs const& weight = inputs[weight_at()];
      require(x.nbDims == 4 && weight.nbDims == 4, "its tensors must have 4 axes");
      auto const apply = [&](DimensionOperation operation, IDimensionExpr const* a, int64_t b) {
        return builder.operation(operation, *a, *builder.constant(b));
      };
      outputs[0] = x;
      outputs[0].d[channel_axis()] = weight.d[0];
      for (int axis : {0, 1}) {
        auto const* gaps = apply(DimensionOperation::kSUB, weight.d[1 + axis], 1);
        auto const* reach = apply(DimensionOperation::kPROD, gaps, settings.dilations[axis]);
        auto const* padded = apply(DimensionOperation::kSUM, x.d[image_axis(axis)], 2 * settings.paddings[axis] - 1);
        auto const* room = builder.operation(DimensionOperation::kSUB, *padded, *reach);
        auto const* steps = apply(DimensionOperation::kFLOOR_DIV, room, settings.strides[axis]);
        outputs[0].d[image_axis(axis)] = apply(DimensionOperation::kSUM, steps, 1);
      }
    });
  }

  int32_t configurePlugin(DynamicPluginTensorDesc const* inputs, int32_t count, DynamicPluginTensorDesc const*,
                          int32_t) noexcept override {
    return status_of([&] { check_shapes(count, [&](int index) { return inputs[index].desc.dims; }); });
  }

  int32_t onShapeChange(PluginTensorDesc const* inputs, int32_t count, PluginTensorDesc const*,
                        int32_t) noexcept override {
    return status_of([&] { check_shapes(count, [&](int index) { return inputs[index].dims; }); });
  }

  size_t getWorkspaceSize(DynamicPluginTensorDesc const* inputs, int32_t, DynamicPluginTensorDesc const*,
                          int32_t) const noexcept override {
    DynamicPluginTensorDesc const& x = inputs[0];
    DynamicPluginTensorDesc const& weight = inputs[weight_at()];
    return workspace_bytes(problem(x.desc.type, x.min, weight.min), problem(x.desc.type, x.max, weight.max));
  }

  int32_t enqueue(PluginTensorDesc const* described, PluginTensorDesc const*, void const* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    auto const address = [](void const* pointer) { return reinterpret_cast<uint64_t>(pointer); };
    uint64_t const mask = settings.mask ? address(inputs[2]) : 0;
    uint64_t const bias = settings.bias ? address(inputs[weight_at() + 1]) : 0;
    return status_of([&] {
      run(problem(described[0].type, described[0].dims, described[weight_at()].dims),
          {address(inputs[0]), address(inputs[1]), mask, address(inputs[weight_at()]), bias, address(outputs[0])},
          address(workspace), stream);
    });
  }

 private:
  Settings const settings;
  std::string const saved;
  PluginField field;
  PluginFieldCollection collection;

  int weight_at() const { return 2 + settings.mask; }
  int channel_axis() const { return settings.channels_last ? 3 : 1; }
  int image_axis(int axis) const { return axis + (settings.channels_last ? 1 : 2); }

  Problem problem(DataType type, Dims const& x, Dims const& weight) const {
    Dtype const dtype = type == DataType::kFLOAT ? kFloat32 : type == DataType::kHALF ? kFloat16 : kBfloat16;
    return {settings,    dtype,       x.d[0],      x.d[channel_axis()], x.d[image_axis(0)], x.d[image_axis(1)],
            weight.d[0], weight.d[1], weight.d[2], weight.d[3]};
  }

  void check_count(int count) const {
    int const wanted = 3 + settings.mask + settings.bias;
    require(count == wanted, "with these fields it takes " + std::to_string(wanted) + " inputs");
  }

  // An extent of -1 is unknown, and fits anything.
  template <typename ShapeOf>
  void check_shapes(int count, ShapeOf shape_of) const {
    check_count(count);
    for (int index = 0; index <= weight_at(); ++index)
      require(shape_of(index).nbDims == 4, "its tensors must have 4 axes");
    Problem const p = problem(DataType::kFLOAT, shape_of(0), shape_of(weight_at()));
    if (settings.bias) {
      Dims const bias = shape_of(weight_at() + 1);
      require(bias.nbDims == 1 && bias.d[0] == p.filters, "it takes one bias for each output channel");
    }
    auto const fits = [](int64_t a, int64_t b) { return a == b || a == -1 || b == -1; };
    int64_t const channels = p.group_inputs * settings.groups;
    require(p.filters % settings.groups == 0, "groups does not divide the output channels");
    require(fits(p.c, channels), "x has other channels than the weight and groups need");
    require(channels % settings.deformable_groups == 0, "deformable_groups does not divide the channels");
    int64_t const height = p.h < 0 ? -1 : p.oh();
    int64_t const width = p.w < 0 ? -1 : p.ow();
    require(height && width, "the dilated kernel is larger than the padded input");
    for (int index = 1; index < weight_at(); ++index) {
      Dims const given = shape_of(index);
      int64_t const wanted_channels = (index == 1 ? 2 : 1) * settings.deformable_groups * p.taps();
      require(fits(given.d[0], p.n) && fits(given.d[channel_axis()], wanted_channels) &&
                  fits(given.d[image_axis(0)], height) && fits(given.d[image_axis(1)], width),
              std::string(index == 1 ? "offset" : "mask") + " has another shape than the input and attributes need");
    }
  }
};

class Creator : public IPluginCreatorV3One {
 public:
  Creator() {
    for (char const* name :
         {"strides", "paddings", "dilations", "groups", "deformable_groups", "mask", "bias", "channels_last", "tf32"})
      fields.emplace_back(name, nullptr, PluginFieldType::kINT32, fields.size() < 3 ? 2 : 1);
    collection = {int32_t(fields.size()), fields.data()};
  }
  char const* getPluginName() const noexcept override { return "DCNv2"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  PluginFieldCollection const* getFieldNames() noexcept override { return &collection; }

  IPluginV3* createPlugin(char const*, PluginFieldCollection const* given, TensorRTPhase phase) noexcept override {
    auto const find = [&](std::string const& name, PluginFieldType type) {
      for (int i = 0; given && i < given->nbFields; ++i)
        if (given->fields[i].name == name && given->fields[i].type == type && given->fields[i].data)
          return given->fields[i];
      throw std::invalid_argument("the field " + name + " is missing, or has another type");
    };
    auto const numbers = [&](std::string const& name, int count) {
      PluginField const found = find(name, PluginFieldType::kINT32);
      require(found.length == count, name + (count == 1 ? " must be one number" : " must be two numbers"));
      return static_cast<int32_t const*>(found.data);
    };
    auto const pair = [&](char const* name) { return Pair{numbers(name, 2)[0], numbers(name, 2)[1]}; };
    auto const flag = [&](char const* name) { return *numbers(name, 1) != 0; };

    IPluginV3* plugin = nullptr;
    status_of([&] {
      if (phase == TensorRTPhase::kBUILD) {
        plugin = new Plugin({pair("strides"), pair("paddings"), pair("dilations"), *numbers("groups", 1),
                             *numbers("deformable_groups", 1), flag("mask"), flag("bias"), flag("channels_last"),
                             flag("tf32")});
      } else {
        PluginField const saved = find("payload", PluginFieldType::kINT8);
        plugin = new Plugin(payload::unseal(std::string(static_cast<char const*>(saved.data), saved.length)));
      }
    });
    return plugin;
  }

 private:
  std::vector<PluginField> fields;
  PluginFieldCollection collection;
};

}  // namespace
}  // namespace dcnv2

// TensorRT's `loadLibrary` calls these two.
extern "C" __attribute__((visibility("default"))) void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  dcnv2::logger_finder = finder;
}

extern "C" __attribute__((visibility("default"))) nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static nvinfer1::IPluginCreatorInterface* const creators[] = {new dcnv2::Creator};
  count = 1;
  return creators;
}
