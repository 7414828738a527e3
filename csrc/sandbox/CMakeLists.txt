# Preloaded into every process of a command that is prebuilt. It is C, so that it brings in no libstdc++.
add_library(torchext_sandbox MODULE
  calls.c copies.c layers.c listings.c locks.c memory.c programs.c sockets.c watch.c)
target_compile_features(torchext_sandbox PRIVATE c_std_11)
target_compile_definitions(torchext_sandbox PRIVATE _GNU_SOURCE)
# Fortified headers define some of these functions inline, and `dlopen` needs a tail call.
target_compile_options(torchext_sandbox PRIVATE -Wall -Wextra -O2 -U_FORTIFY_SOURCE -fno-stack-protector)
target_link_libraries(torchext_sandbox PRIVATE ${CMAKE_DL_LIBS})
target_link_options(torchext_sandbox PRIVATE LINKER:-Bsymbolic-functions)
set_target_properties(torchext_sandbox PROPERTIES C_VISIBILITY_PRESET hidden)
install(TARGETS torchext_sandbox LIBRARY DESTINATION torchext/sandbox)
