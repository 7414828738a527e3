"""The virtual GPU: in a process that installs it, torch and Triton see a profile instead of hardware."""
