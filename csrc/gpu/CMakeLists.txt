# The native answers of the virtual GPU. Only its worker processes load this library.
add_library(torchext_virtual MODULE answers.cpp hip_answers.cpp hip_launches.cpp)
target_compile_features(torchext_virtual PRIVATE cxx_std_17)
target_compile_options(torchext_virtual PRIVATE -Wall -Wextra -fno-exceptions)
# It loads before torch, and must not bring in an older libstdc++ than the one torch would find.
target_link_options(torchext_virtual PRIVATE LINKER:--as-needed)
set_target_properties(torchext_virtual PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS torchext_virtual LIBRARY DESTINATION torchext/gpu)
