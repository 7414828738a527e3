# The native answers of the virtual GPU. Only its worker processes load this library.
add_library(torchext_virtual MODULE answers.cpp hip_answers.cpp)
target_compile_features(torchext_virtual PRIVATE cxx_std_17)
target_compile_options(torchext_virtual PRIVATE -Wall -Wextra)
set_target_properties(torchext_virtual PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS torchext_virtual LIBRARY DESTINATION torchext/inductor/virtual)
