# cmake -S examples/c -B build/c -DCMAKE_PREFIX_PATH="$(python -c 'import torchext; print(*torchext.__path__)')"
cmake_minimum_required(VERSION 3.18)
project(torchext_example LANGUAGES C)

find_package(torchext CONFIG REQUIRED)

# The program needs HIP for its own memory. The loader then uses the same copy.
find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h PATHS $ENV{ROCM_PATH}/include /opt/rocm/include REQUIRED)
find_library(HIP_LIBRARY amdhip64 PATHS $ENV{ROCM_PATH}/lib /opt/rocm/lib REQUIRED)

add_executable(add add.c)
target_compile_definitions(add PRIVATE __HIP_PLATFORM_AMD__)
target_include_directories(add SYSTEM PRIVATE ${HIP_INCLUDE_DIR})
target_link_libraries(add PRIVATE torchext::loader ${HIP_LIBRARY})
