# pip builds everything here through setup.py. Plain CMake, or add_subdirectory, builds the C library alone.
cmake_minimum_required(VERSION 3.18...3.31)
project(torchext LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

function(torchext_configure target)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(${target} PRIVATE -Wall -Wextra)
endfunction()

add_library(torchext_core STATIC
  csrc/loader/bundle.cpp
  csrc/loader/code_object.cpp
  csrc/loader/hip.cpp
  csrc/loader/kernel.cpp
  csrc/loader/kernel_layout.cpp
  csrc/loader/signature.cpp
  csrc/loader/target_id.cpp)
torchext_configure(torchext_core)
target_include_directories(torchext_core PUBLIC csrc/include csrc/loader)
target_link_libraries(torchext_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(torchext_loader SHARED csrc/loader/c_api.cpp)
add_library(torchext::loader ALIAS torchext_loader)
torchext_configure(torchext_loader)
set_target_properties(torchext_loader PROPERTIES OUTPUT_NAME torchext EXPORT_NAME loader)
target_include_directories(torchext_loader INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>)
target_link_libraries(torchext_loader PRIVATE torchext_core)

# In a wheel, the package's directory is the C library's prefix.
if(SKBUILD)
  set(prefix torchext/)
else()
  set(prefix "")
endif()
install(TARGETS torchext_loader EXPORT torchext LIBRARY DESTINATION ${prefix}lib INCLUDES DESTINATION ${prefix}include)
install(FILES csrc/include/torchext.h DESTINATION ${prefix}include)
install(EXPORT torchext NAMESPACE torchext:: FILE torchextConfig.cmake DESTINATION ${prefix}lib/cmake/torchext)

if(SKBUILD)
  # An extension module takes Python's symbols from the interpreter, so only the headers are needed.
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  add_library(_shim MODULE csrc/python/launcher.cpp csrc/python/module.cpp)
  torchext_configure(_shim)
  set_target_properties(_shim PROPERTIES PREFIX "" SUFFIX .abi3.so)
  target_compile_definitions(_shim PRIVATE Py_LIMITED_API=0x030A0000)
  target_link_libraries(_shim PRIVATE torchext_core Python::Module)
  install(TARGETS _shim LIBRARY DESTINATION torchext/bundle)

  add_subdirectory(csrc/sandbox)
  add_subdirectory(csrc/modules)
  add_subdirectory(csrc/pjrt)
  add_subdirectory(csrc/processes)
  add_subdirectory(csrc/gpu)
endif()
