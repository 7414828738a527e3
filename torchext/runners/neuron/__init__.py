"""AWS Neuron, for fleets that also hold Trainium or Inferentia. AMD kernels do not run there."""
