// The C functions through which native.py calls a compiled plugin. They do not link to TensorRT.
#include "interfaces.h"

using namespace host;

static_assert(NV_TENSORRT_MAJOR >= 10 || NV_TENSORRT_MAJOR == 1, "the headers must be of TensorRT 10 or later, or RTX");
static_assert(sizeof(Dims) == 72 && sizeof(PluginTensorDesc) == 88 && sizeof(DynamicPluginTensorDesc) == 304 &&
                  sizeof(PluginField) == 24,
              "native.py assumes other layouts than these headers have");

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {
// These are never destroyed, since a library's own static objects may use them as the process ends.
Logger& logger = *new Logger;
Registry& registry = *new Registry;

template <typename Function>
auto on_creator(IPluginCreatorInterface* creator, Function function) {
  return Registry::is_v2(creator) ? function(static_cast<IPluginCreator*>(creator))
                                  : function(static_cast<IPluginCreatorV3One*>(creator));
}
}  // namespace

// A library that registers itself calls these two, which it would otherwise take from TensorRT.
EXPORT IPluginRegistry* getPluginRegistry() noexcept { return &registry; }
EXPORT ILogger* getLogger() noexcept { return &logger; }

EXPORT int header_version() { return NV_TENSORRT_VERSION; }
EXPORT ILoggerFinder* logger_finder() { return &logger; }
EXPORT int logged_errors() { return logger.errors; }

// Creators.

EXPORT int registered_count() { return registry.creators.size(); }
EXPORT IPluginCreatorInterface* registered(int index) { return registry.creators[index]; }
EXPORT char const* registered_namespace(int index) { return registry.namespaces[index].c_str(); }
EXPORT int register_with(IPluginRegistry* other, IPluginCreatorInterface* creator, char const* space) {
  return other->registerCreator(*creator, space);
}

EXPORT char const* creator_kind(IPluginCreatorInterface* creator) { return creator->getInterfaceInfo().kind; }
EXPORT char const* creator_identity(IPluginCreatorInterface* creator, int part) {
  return on_creator(creator, [part](auto* own) {
    return part == 0 ? own->getPluginName() : part == 1 ? own->getPluginVersion() : own->getPluginNamespace();
  });
}
EXPORT PluginFieldCollection const* creator_fields(IPluginCreatorInterface* creator) {
  return on_creator(creator, [](auto* own) { return own->getFieldNames(); });
}

EXPORT Plugin* create_v3(IPluginCreatorV3One* creator, char const* name, PluginFieldCollection const* fields,
                         TensorRTPhase phase) {
  return V3::of(creator->createPlugin(name, fields, phase));
}
EXPORT IPluginV2* create_v2(IPluginCreator* creator, char const* name, PluginFieldCollection const* fields,
                            TensorRTPhase phase) {
  if (phase == TensorRTPhase::kBUILD) return creator->createPlugin(name, fields);
  return creator->deserializePlugin(name, fields->fields[0].data, fields->fields[0].length);
}
// The top byte names the interface, and the rest is the version of the plugin's headers.
EXPORT int version_of_v2(IPluginV2* plugin) { return plugin->getTensorRTVersion(); }
EXPORT Plugin* adopt_v2(IPluginV2* plugin, char const* space) {
  plugin->setPluginNamespace(space);
  return V2::of(plugin);
}

// Plugins.

EXPORT void plugin_destroy(Plugin* plugin) { delete plugin; }
EXPORT void const* plugin_address(Plugin* plugin) { return plugin->address(); }
EXPORT char const* plugin_identity(Plugin* plugin, int part) { return plugin->identity(part); }
EXPORT Plugin* plugin_clone(Plugin* plugin) { return plugin->clone(); }
EXPORT int plugin_save(Plugin* plugin, PluginFieldCollection const** fields) { return plugin->save(fields); }
EXPORT int plugin_outputs(Plugin* plugin) { return plugin->outputs(); }
EXPORT int plugin_output_types(Plugin* plugin, DataType const* inputs, int count, DataType* outputs) {
  return plugin->output_types(inputs, count, outputs);
}

// Writes the number of each output extent's node to `outputs`. `nodes` stay valid until the next call.
EXPORT int plugin_output_shapes(Plugin* plugin, Dims const* inputs, int count, Dims* outputs, Node const** nodes) {
  thread_local std::vector<Node> kept;
  Expressions builder;
  std::vector<DimsExprs> given, returned(plugin->outputs(), DimsExprs{-1, {}});
  for (int i = 0; i < count; ++i) given.push_back(builder.of_input(i, inputs[i]));
  int const status = plugin->output_shapes(given.data(), count, returned.data(), builder);
  for (size_t i = 0; i < returned.size(); ++i) {
    outputs[i].nbDims = returned[i].nbDims;
    for (int axis = 0; axis < std::min<int>(returned[i].nbDims, +Dims::MAX_DIMS); ++axis)
      outputs[i].d[axis] = builder.number(returned[i].d[axis]);
  }
  kept = builder.nodes;
  *nodes = kept.data();
  return status;
}

EXPORT int plugin_supports(Plugin* plugin, int position, DynamicPluginTensorDesc const* tensors, int inputs,
                           int outputs) {
  return plugin->supports(position, tensors, inputs, outputs);
}
EXPORT int plugin_configure(Plugin* plugin, DynamicPluginTensorDesc const* tensors, int inputs, int outputs) {
  return plugin->configure(tensors, inputs, outputs);
}
EXPORT size_t plugin_workspace(Plugin* plugin, DynamicPluginTensorDesc const* tensors, int inputs, int outputs) {
  return plugin->workspace(tensors, inputs, outputs);
}
// `tactics` stay valid until the next call.
EXPORT int plugin_tactics(Plugin* plugin, int32_t const** tactics, int* count) {
  thread_local std::vector<int32_t> kept;
  kept.clear();
  int const status = plugin->tactics(kept);
  *tactics = kept.data();
  *count = kept.size();
  return status;
}
EXPORT int plugin_initialize(Plugin* plugin) { return plugin->initialize(); }
EXPORT Plugin* plugin_attach(Plugin* plugin) { return plugin->attach(); }
EXPORT int plugin_set_tactic(Plugin* plugin, int tactic) { return plugin->set_tactic(tactic); }
EXPORT int plugin_change_shapes(Plugin* plugin, PluginTensorDesc const* tensors, int inputs, int outputs) {
  return plugin->change_shapes(tensors, inputs, outputs);
}
EXPORT int plugin_enqueue(Plugin* plugin, PluginTensorDesc const* tensors, int inputs, void* const* pointers,
                          void* workspace, cudaStream_t stream) {
  return plugin->enqueue(tensors, inputs, pointers, workspace, stream);
}
