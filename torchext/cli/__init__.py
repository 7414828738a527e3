"""The `torchext` command."""
