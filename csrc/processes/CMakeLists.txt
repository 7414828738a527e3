# Preloaded into clang and its bundler.
add_library(torchext_forks MODULE forks.c)
target_compile_features(torchext_forks PRIVATE c_std_11)
target_compile_definitions(torchext_forks PRIVATE _GNU_SOURCE)
target_compile_options(torchext_forks PRIVATE -Wall -Wextra -O2)
target_link_libraries(torchext_forks PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS torchext_forks LIBRARY DESTINATION torchext/processes)
