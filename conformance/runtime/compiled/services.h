// What TensorRT gives a plugin: a logger, a registry, an allocator and a builder of shape expressions.
#pragma once
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <limits>
#include <map>
#include <string>
#include <vector>

namespace host {
using namespace nvinfer1;

// Prints errors, which the worker reads back, and counts them.
struct Logger : ILogger, ILoggerFinder {
  int errors = 0;
  void log(Severity severity, char const* message) noexcept override {
    if (severity > Severity::kERROR) return;
    ++errors;
    std::fprintf(stderr, "%s\n", message);
  }
  ILogger* findLogger() override { return this; }
};

// Collects the creators of libraries that register themselves. Its methods are the union of those in TensorRT 10 and
// 11, so none is marked `override`.
struct Registry : IPluginRegistry {
  std::vector<IPluginCreatorInterface*> creators;
  std::deque<std::string> namespaces;
  std::map<std::string, std::pair<IPluginResource*, int>> resources;

  bool registerCreator(IPluginCreatorInterface& creator, char const* space) noexcept {
    creators.push_back(&creator);
    namespaces.emplace_back(space ? space : "");
    if (is_v2(&creator)) static_cast<IPluginCreator&>(creator).setPluginNamespace(namespaces.back().c_str());
    return true;
  }
  bool registerCreator(IPluginCreator& creator, char const* space) noexcept {
    return registerCreator(static_cast<IPluginCreatorInterface&>(creator), space);
  }
  IPluginCreatorInterface* const* getAllCreators(int32_t* count) const noexcept {
    if (count) *count = creators.size();
    return creators.data();
  }
  IPluginCreatorInterface* const* getAllCreatorsRecursive(int32_t* count) noexcept { return getAllCreators(count); }
  IPluginCreatorInterface* getCreator(char const* name, char const* version, char const* space) noexcept {
    for (size_t i = 0; i < creators.size(); ++i) {
      auto const matches = [&](auto* creator) {
        return !std::strcmp(creator->getPluginName(), name) && !std::strcmp(creator->getPluginVersion(), version);
      };
      bool const found = is_v2(creators[i]) ? matches(static_cast<IPluginCreator*>(creators[i]))
                                            : matches(static_cast<IPluginCreatorV3One*>(creators[i]));
      if (found && namespaces[i] == space) return creators[i];
    }
    return nullptr;
  }
  IPluginCreator* getPluginCreator(char const* name, char const* version, char const* space) noexcept {
    IPluginCreatorInterface* const creator = getCreator(name, version, space);
    return creator && is_v2(creator) ? static_cast<IPluginCreator*>(creator) : nullptr;
  }
  IPluginResource* acquirePluginResource(char const* key, IPluginResource* resource) noexcept {
    auto& [shared, users] = resources[key];
    if (!shared && resource) shared = resource->clone();
    users += shared != nullptr;
    return shared;
  }
  int32_t releasePluginResource(char const* key) noexcept {
    auto& [shared, users] = resources[key];
    if (!shared) return -1;
    if (--users) return 0;
    int32_t const status = shared->release();
    delete shared;
    shared = nullptr;
    return status;
  }
  static bool is_v2(IPluginCreatorInterface const* creator) {
    return !std::strcmp(creator->getInterfaceInfo().kind, "PLUGIN CREATOR_V1");
  }

  // The rest is for applications, and plugins have no use for it.
  IPluginCreator* const* getPluginCreatorList(int32_t* count) const noexcept {
    if (count) *count = 0;
    return nullptr;
  }
  bool deregisterCreator(IPluginCreator const&) noexcept { return true; }
  bool deregisterCreator(IPluginCreatorInterface const&) noexcept { return true; }
  void setErrorRecorder(IErrorRecorder*) noexcept {}
  IErrorRecorder* getErrorRecorder() const noexcept { return nullptr; }
  bool isParentSearchEnabled() const { return false; }
  void setParentSearchEnabled(bool) {}
  PluginLibraryHandle loadLibrary(char const*) noexcept { return nullptr; }
  void deregisterLibrary(PluginLibraryHandle) noexcept {}
};

// Allocates through the CUDA driver, in the thread's current context. With no driver, every allocation fails.
struct Context : IPluginResourceContext, IGpuAllocator {
  void* allocate(uint64_t size, uint64_t, AllocatorFlags) noexcept override {
    void* memory = nullptr;
    auto const allocate = reinterpret_cast<int (*)(void**, size_t)>(driver("cuMemAlloc_v2"));
    return allocate && size && allocate(&memory, size) == 0 ? memory : nullptr;
  }
  bool deallocate(void* memory) noexcept override {
    auto const release = reinterpret_cast<int (*)(void*)>(driver("cuMemFree_v2"));
    return !memory || (release && release(memory) == 0);
  }
  IGpuAllocator* getGpuAllocator() const noexcept override { return const_cast<Context*>(this); }
  IErrorRecorder* getErrorRecorder() const noexcept override { return nullptr; }
  static void* driver(char const* function) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    return library ? dlsym(library, function) : nullptr;
  }
};

// One node of a shape expression. `Node` in native.py has the same layout.
struct Node {
  enum : int64_t { kConstant = -1, kInputExtent = -2, kSizeTensor = -3 };
  int64_t kind;           // one of the above, or a DimensionOperation
  int64_t first, second;  // a constant's value; an input and its axis; or the numbers of the operands' nodes
};

// Records the expressions that a plugin builds, so that they can be evaluated when it no longer has a build phase.
class Expressions : public IExprBuilder, apiv::VExprBuilder {
 public:
  std::vector<Node> nodes;

  Expressions() { mImpl = this; }

  // As in TensorRT, an extent that varies (-1) is not a constant, and has no value that a plugin could read.
  DimsExprs of_input(int input, Dims const& shape) {
    DimsExprs extents{shape.nbDims, {}};
    for (int axis = 0; axis < shape.nbDims; ++axis)
      extents.d[axis] = shape.d[axis] >= 0 ? constant(shape.d[axis]) : add({Node::kInputExtent, input, axis});
    return extents;
  }

  // Returns the number of an expression's node, or -1 if the pointer is not one of ours.
  int64_t number(IDimensionExpr const* expression) const {
    for (size_t i = 0; i < expressions.size(); ++i)
      if (&expressions[i] == expression) return i;
    return -1;
  }

 private:
  struct Expression : IDimensionExpr, apiv::VDimensionExpr {
    Node node;
    explicit Expression(Node given) : node(given) { mImpl = this; }
    bool isConstant() const override { return node.kind == Node::kConstant; }
    int64_t getConstantValue() const override {
      return isConstant() ? node.first : std::numeric_limits<int64_t>::min();
    }
    bool isSizeTensor() const override { return node.kind == Node::kSizeTensor; }
  };
  std::deque<Expression> expressions;

  IDimensionExpr const* add(Node node) {
    nodes.push_back(node);
    return &expressions.emplace_back(node);
  }
  IDimensionExpr const* constant(int64_t value) override { return add({Node::kConstant, value, 0}); }
  IDimensionExpr const* declareSizeTensor(int32_t, IDimensionExpr const&, IDimensionExpr const&) override {
    return add({Node::kSizeTensor, 0, 0});
  }
  IDimensionExpr const* operation(DimensionOperation kind, IDimensionExpr const& a, IDimensionExpr const& b) override {
    if (!a.isConstant() || !b.isConstant()) return add({static_cast<int64_t>(kind), number(&a), number(&b)});
    int64_t const x = a.getConstantValue();
    int64_t const y = b.getConstantValue();
    auto const floor_divide = [y](int64_t x) { return x / y - (x % y != 0 && (x < 0) != (y < 0)); };
    switch (kind) {
      case DimensionOperation::kSUM: return constant(x + y);
      case DimensionOperation::kPROD: return constant(x * y);
      case DimensionOperation::kMAX: return constant(std::max(x, y));
      case DimensionOperation::kMIN: return constant(std::min(x, y));
      case DimensionOperation::kSUB: return constant(x - y);
      case DimensionOperation::kEQUAL: return constant(x == y);
      case DimensionOperation::kLESS: return constant(x < y);
      case DimensionOperation::kFLOOR_DIV: return constant(y ? floor_divide(x) : -1);
      case DimensionOperation::kCEIL_DIV: return constant(y ? -floor_divide(-x) : -1);
    }
    return nullptr;
  }
};

}  // namespace host
