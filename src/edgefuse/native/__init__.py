"""Machine code for processors: LLVM, and the little native code that every model shares."""
