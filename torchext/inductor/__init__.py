"""The backend, the virtual GPU and the graph cache: all that touches torch's private names."""
