cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES 75 CACHE STRING "Newer GPUs compile its PTX as they load it")
project(gate CXX CUDA)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

# The custom op, against the Paddle of the active Python environment.
execute_process(
  COMMAND python -c "import importlib.util; print(*importlib.util.find_spec('paddle').submodule_search_locations)"
  OUTPUT_VARIABLE PADDLE OUTPUT_STRIP_TRAILING_WHITESPACE)
add_library(gate_op SHARED op.cc)
target_include_directories(gate_op SYSTEM PRIVATE ${PADDLE}/include ${PADDLE}/include/third_party)
target_compile_definitions(gate_op PRIVATE PADDLE_NO_PYTHON)
target_link_libraries(gate_op PRIVATE ${PADDLE}/base/libpaddle.so)

# The plugin. It needs TensorRT's headers, and does not link to TensorRT.
find_path(TENSORRT_HEADERS NvInferRuntime.h HINTS ENV TENSORRT_INCLUDE REQUIRED)
add_library(gate_plugin SHARED plugin.cu)
target_include_directories(gate_plugin SYSTEM PRIVATE ${TENSORRT_HEADERS})
