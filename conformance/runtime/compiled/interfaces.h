// One set of calls for IPluginV3 and IPluginV2DynamicExt. A result of 0 means success.
#pragma once
#include "services.h"

namespace host {

constexpr int kMissingCapability = -9001;
constexpr int kWrotePastItsSize = -9002;

// In all methods, `tensors` holds the inputs and then the outputs.
struct Plugin {
  virtual ~Plugin() = default;
  virtual void const* address() const = 0;
  virtual char const* identity(int part) const = 0;  // its name, version or namespace
  virtual Plugin* clone() = 0;
  virtual int save(PluginFieldCollection const** fields) = 0;

  virtual int outputs() = 0;
  virtual int output_types(DataType const* inputs, int count, DataType* outputs) = 0;
  virtual int output_shapes(DimsExprs const* inputs, int count, DimsExprs* outputs, IExprBuilder& builder) = 0;
  virtual bool supports(int position, DynamicPluginTensorDesc const* tensors, int inputs, int outputs) = 0;
  virtual int configure(DynamicPluginTensorDesc const* tensors, int inputs, int outputs) = 0;
  virtual size_t workspace(DynamicPluginTensorDesc const* tensors, int inputs, int outputs) = 0;
  virtual int tactics(std::vector<int32_t>&) { return 0; }

  virtual int initialize() { return 0; }
  virtual Plugin* attach() = 0;
  virtual int set_tactic(int) { return 0; }
  virtual int change_shapes(PluginTensorDesc const* tensors, int inputs, int outputs) = 0;
  virtual int enqueue(PluginTensorDesc const* tensors, int inputs, void* const* pointers, void* workspace,
                      cudaStream_t stream) = 0;
};

class V3 : public Plugin {
 public:
  static Plugin* of(IPluginV3* plugin, Context* context = nullptr) {
    if (plugin) return new V3(plugin, context);
    delete context;
    return nullptr;
  }
  ~V3() override {
    delete plugin;
    delete context;
  }
  void const* address() const override { return plugin; }
  char const* identity(int part) const override {
    auto* const core = static_cast<IPluginV3OneCore*>(plugin->getCapabilityInterface(PluginCapabilityType::kCORE));
    if (!core) return nullptr;
    return part == 0 ? core->getPluginName() : part == 1 ? core->getPluginVersion() : core->getPluginNamespace();
  }
  Plugin* clone() override { return of(plugin->clone()); }
  int save(PluginFieldCollection const** fields) override {
    if (!runtime()) return kMissingCapability;
    *fields = runtime()->getFieldsToSerialize();
    return *fields == nullptr;
  }

  int outputs() override { return build() ? build()->getNbOutputs() : kMissingCapability; }
  int output_types(DataType const* inputs, int count, DataType* types) override {
    return build()->getOutputDataTypes(types, outputs(), inputs, count);
  }
  int output_shapes(DimsExprs const* inputs, int count, DimsExprs* shapes, IExprBuilder& builder) override {
    return build()->getOutputShapes(inputs, count, nullptr, 0, shapes, outputs(), builder);
  }
  bool supports(int position, DynamicPluginTensorDesc const* tensors, int inputs, int outputs) override {
    return build()->supportsFormatCombination(position, tensors, inputs, outputs);
  }
  int configure(DynamicPluginTensorDesc const* tensors, int inputs, int outputs) override {
    return build()->configurePlugin(tensors, inputs, tensors + inputs, outputs);
  }
  size_t workspace(DynamicPluginTensorDesc const* tensors, int inputs, int outputs) override {
    return build()->getWorkspaceSize(tensors, inputs, tensors + inputs, outputs);
  }
  int tactics(std::vector<int32_t>& found) override {
    int const count = build()->getNbTactics();
    if (count <= 0) return count;
    found.resize(count);
    return build()->getValidTactics(found.data(), count);
  }

  Plugin* attach() override {
    if (!runtime()) return nullptr;
    auto* const resources = new Context;
    return of(runtime()->attachToContext(resources), resources);
  }
  int set_tactic(int tactic) override { return runtime()->setTactic(tactic); }
  int change_shapes(PluginTensorDesc const* tensors, int inputs, int outputs) override {
    return runtime()->onShapeChange(tensors, inputs, tensors + inputs, outputs);
  }
  int enqueue(PluginTensorDesc const* tensors, int inputs, void* const* pointers, void* workspace,
              cudaStream_t stream) override {
    return runtime()->enqueue(tensors, tensors + inputs, pointers, pointers + inputs, workspace, stream);
  }

 private:
  IPluginV3* plugin;
  Context* context;

  V3(IPluginV3* plugin, Context* context) : plugin(plugin), context(context) {}
  IPluginV3OneBuild* build() const {
    return static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
  }
  IPluginV3OneRuntime* runtime() const {
    return static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  }
};

// An engine initializes its own copy of the plugin. What runs in a context is a clone of that, which is attached but
// never initialized.
class V2 : public Plugin {
 public:
  static Plugin* of(IPluginV2* plugin) { return plugin ? new V2(static_cast<IPluginV2DynamicExt*>(plugin)) : nullptr; }
  ~V2() override {
    if (context) plugin->detachFromContext();
    if (is_initialized) plugin->terminate();
    plugin->destroy();
    delete context;
  }
  void const* address() const override { return plugin; }
  char const* identity(int part) const override {
    return part == 0 ? plugin->getPluginType() : part == 1 ? plugin->getPluginVersion() : plugin->getPluginNamespace();
  }
  Plugin* clone() override { return of(plugin->clone()); }
  int save(PluginFieldCollection const** fields) override {
    constexpr char kGuard = 0x5a;
    size_t const size = plugin->getSerializationSize();
    saved.assign(size, 0);
    saved.resize(size + 4096, kGuard);
    plugin->serialize(saved.data());
    field = PluginField("serialized", saved.data(), PluginFieldType::kUNKNOWN, size);
    collection = {1, &field};
    *fields = &collection;
    bool const is_intact = std::all_of(saved.begin() + size, saved.end(), [](char byte) { return byte == kGuard; });
    return is_intact ? 0 : kWrotePastItsSize;
  }

  int outputs() override { return plugin->getNbOutputs(); }
  int output_types(DataType const* inputs, int count, DataType* types) override {
    for (int i = 0; i < outputs(); ++i) types[i] = plugin->getOutputDataType(i, inputs, count);
    return 0;
  }
  int output_shapes(DimsExprs const* inputs, int count, DimsExprs* shapes, IExprBuilder& builder) override {
    for (int i = 0; i < outputs(); ++i) shapes[i] = plugin->getOutputDimensions(i, inputs, count, builder);
    return 0;
  }
  bool supports(int position, DynamicPluginTensorDesc const* tensors, int inputs, int outputs) override {
    std::vector<PluginTensorDesc> plain;
    for (int i = 0; i < inputs + outputs; ++i) plain.push_back(tensors[i].desc);
    return plugin->supportsFormatCombination(position, plain.data(), inputs, outputs);
  }
  int configure(DynamicPluginTensorDesc const* tensors, int inputs, int outputs) override {
    plugin->configurePlugin(tensors, inputs, tensors + inputs, outputs);
    return 0;
  }
  size_t workspace(DynamicPluginTensorDesc const* tensors, int inputs, int outputs) override {
    std::vector<PluginTensorDesc> largest;
    for (int i = 0; i < inputs + outputs; ++i) {
      largest.push_back(tensors[i].desc);
      largest.back().dims = tensors[i].max;
    }
    return plugin->getWorkspaceSize(largest.data(), inputs, largest.data() + inputs, outputs);
  }

  int initialize() override {
    if (is_initialized) return 0;
    int const status = plugin->initialize();
    is_initialized = status == 0;
    return status;
  }
  Plugin* attach() override {
    auto* const copy = static_cast<V2*>(clone());
    if (!copy) return nullptr;
    // TensorRT 10 and later pass no cuDNN or cuBLAS handle, unless an application asks for those tactic sources.
    copy->context = new Context;
    copy->plugin->attachToContext(nullptr, nullptr, copy->context);
    return copy;
  }
  int change_shapes(PluginTensorDesc const* tensors, int inputs, int outputs) override {
    std::vector<DynamicPluginTensorDesc> exact;
    for (int i = 0; i < inputs + outputs; ++i)
      exact.push_back({tensors[i], tensors[i].dims, tensors[i].dims, tensors[i].dims});
    return configure(exact.data(), inputs, outputs);
  }
  int enqueue(PluginTensorDesc const* tensors, int inputs, void* const* pointers, void* workspace,
              cudaStream_t stream) override {
    return plugin->enqueue(tensors, tensors + inputs, pointers, pointers + inputs, workspace, stream);
  }

 private:
  IPluginV2DynamicExt* plugin;
  Context* context = nullptr;
  bool is_initialized = false;
  std::vector<char> saved;
  PluginField field;
  PluginFieldCollection collection;

  explicit V2(IPluginV2DynamicExt* plugin) : plugin(plugin) {}
};

}  // namespace host
