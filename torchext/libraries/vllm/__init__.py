"""vLLM: its compiled graphs in the store, and its start on the virtual GPU."""
