// Launches the embedded kernels through the CUDA driver, which is opened on first use. So a build needs no GPU.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "launches.h"

namespace dcnv2 {

// One compiled source file, for the GPUs of one major compute capability.
struct Cubin {
  int major;
  int dtype;
  std::string file;
  std::vector<int> tiling;  // for fused.cu, the `specialization` of its tiling
  bool is_usual;
  unsigned char const* data;
};
extern std::vector<Cubin> const kCubins;  // library.py writes this

inline std::vector<int> specialization(Tiling const& t) {
  return {t.unit, t.slabs, t.pixels, t.across, t.along, t.stages, t.blocks, t.cluster(), t.bulk, t.samplers};
}

// Whether the problem is of `USUAL_LAYER` in library.py.
inline bool is_usual(Problem const& p) {
  bool const has_no_groups = p.settings.groups == 1 && p.settings.deformable_groups == 1;
  return p.dtype != kFloat32 && p.kh == 3 && p.kw == 3 && has_no_groups && p.c % 64 == 0;
}

inline Cubin const& cubin_of(Launch const& launch, Problem const& p, Device const& device) {
  std::string const file = launch.tiling ? "fused.cu" : launch.kernel == "general" ? "general.cu" : "transpose_reduce.cu";
  std::vector<int> const tiling = launch.tiling ? specialization(*launch.tiling) : std::vector<int>{};
  for (Cubin const& cubin : kCubins)
    if (cubin.major == device.major && cubin.dtype == p.dtype && cubin.file == file && cubin.tiling == tiling &&
        cubin.is_usual == (launch.tiling && is_usual(p)))
      return cubin;
  throw std::runtime_error("this library has no kernels for compute capability " + std::to_string(device.major) + "." +
                           std::to_string(device.minor));
}

inline void* driver_function(char const* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  require(function, std::string("libcuda.so.1 is missing, or lacks ") + name);
  return function;
}

// None of the functions that are called here has a second version, whose name cuda.h would substitute.
#define DRIVER(name, ...)                                                                              \
  do {                                                                                                 \
    static auto const function = reinterpret_cast<decltype(&name)>(driver_function(#name));            \
    if (CUresult const status = function(__VA_ARGS__))                                                 \
      throw std::runtime_error(#name " failed with status " + std::to_string(static_cast<int>(status))); \
  } while (false)

inline Device current_device() {
  CUdevice index;
  DRIVER(cuCtxGetDevice, &index);
  Device device;
  DRIVER(cuDeviceGetAttribute, &device.major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, index);
  DRIVER(cuDeviceGetAttribute, &device.minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, index);
  DRIVER(cuDeviceGetAttribute, &device.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, index);
  DRIVER(cuDeviceGetAttribute, &device.shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, index);
  return device;
}

// Loads a kernel once for each context.
inline CUfunction function_of(Launch const& launch, Problem const& p, Device const& device) {
  static std::mutex mutex;
  static std::map<std::tuple<unsigned long long, void const*, std::string>, CUfunction> loaded;
  unsigned long long context;
  DRIVER(cuCtxGetId, nullptr, &context);
  Cubin const& cubin = cubin_of(launch, p, device);
  std::lock_guard const lock(mutex);
  CUfunction& kept = loaded[{context, cubin.data, launch.kernel}];
  if (!kept) {
    CUmodule module;
    CUfunction kernel;
    int used;
    DRIVER(cuModuleLoadData, &module, cubin.data);
    DRIVER(cuModuleGetFunction, &kernel, module, launch.kernel.c_str());
    DRIVER(cuFuncGetAttribute, &used, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel);
    DRIVER(cuFuncSetAttribute, kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device.shared_bytes - used);
    kept = kernel;
  }
  return kept;
}

// Gives Hopper's copy engine the shapes of the weight and of one tile.
inline void describe_filters(CUtensorMap* map, Problem const& p, Tiling const& tiling, uint64_t weight) {
  cuuint64_t const row = p.group_inputs * p.item_bytes();
  cuuint64_t const extents[] = {cuuint64_t(p.group_inputs), cuuint64_t(p.taps()), cuuint64_t(p.filters)};
  cuuint64_t const strides[] = {row, p.taps() * row};
  cuuint32_t const box[] = {cuuint32_t(128 / p.item_bytes()), 1, cuuint32_t(std::min(tiling.tile_filters(), 256))};
  cuuint32_t const steps[] = {1, 1, 1};
  auto const type = p.item_bytes() == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  DRIVER(cuTensorMapEncodeTiled, map, type, 3, reinterpret_cast<void*>(weight), extents, strides, box, steps,
         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

inline void run(Problem const& p, std::array<uint64_t, 6> const& pointers, uint64_t workspace, CUstream stream) {
  Device const device = current_device();
  for (Launch& launch : launches(p, device, pointers, workspace)) {
    alignas(128) CUtensorMap map = {};
    std::vector<void*> arguments;
    if (launch.tiling) {
      if (launch.tiling->bulk) describe_filters(&map, p, *launch.tiling, pointers[3]);
      arguments.push_back(&map);
    }
    for (std::string& argument : launch.arguments) arguments.push_back(argument.data());

    CUlaunchAttribute early = {};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    auto const [x, y, z] = launch.grid;
    CUlaunchConfig const config = {unsigned(x), unsigned(y), unsigned(z), unsigned(launch.threads), 1, 1,
                                   unsigned(launch.shared_bytes), stream, &early, launch.overlap && device.major >= 9};
    DRIVER(cuLaunchKernelEx, &config, function_of(launch, p, device), arguments.data(), nullptr);
  }
}

}  // namespace dcnv2
