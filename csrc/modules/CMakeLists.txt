# Preloaded into the tools that build a module.
add_library(torchext_reads MODULE reads.c)
target_compile_features(torchext_reads PRIVATE c_std_11)
target_compile_definitions(torchext_reads PRIVATE _GNU_SOURCE)
# Fortified headers define some of these functions inline.
target_compile_options(torchext_reads PRIVATE -Wall -Wextra -O2 -U_FORTIFY_SOURCE)
target_link_libraries(torchext_reads PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS torchext_reads LIBRARY DESTINATION torchext/modules)
