# The PJRT probe. Only the child process of the Neuron runner loads this library.
add_library(torchext_pjrt MODULE probe.cpp)
torchext_configure(torchext_pjrt)
target_link_libraries(torchext_pjrt PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS torchext_pjrt LIBRARY DESTINATION torchext/runners/neuron)
