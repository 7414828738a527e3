"""Recipe -> LLVM IR -> code object -> fat kernel."""
