"""The backend, and one patch of torch a file."""
