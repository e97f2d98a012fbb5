"""What any compiling backend needs. It knows no LLVM and no instruction set."""
