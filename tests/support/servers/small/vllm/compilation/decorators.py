"""A release without the function that torchext patches."""
