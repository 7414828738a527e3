# Preloaded into every process of a command that is prebuilt. It is C, so that it brings in no libstdc++.
add_library(torchext_isolation MODULE calls.c layers.c listings.c locks.c)
target_compile_features(torchext_isolation PRIVATE c_std_11)
target_compile_definitions(torchext_isolation PRIVATE _GNU_SOURCE)
# Fortified headers define some of these functions inline, and `dlopen` needs a tail call.
target_compile_options(torchext_isolation PRIVATE -Wall -Wextra -O2 -U_FORTIFY_SOURCE -fno-stack-protector)
target_link_libraries(torchext_isolation PRIVATE ${CMAKE_DL_LIBS})
target_link_options(torchext_isolation PRIVATE LINKER:-Bsymbolic-functions)
set_target_properties(torchext_isolation PROPERTIES C_VISIBILITY_PRESET hidden)
install(TARGETS torchext_isolation LIBRARY DESTINATION torchext/isolation)
