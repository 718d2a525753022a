"""Forms of the kernels that send more bytes in fewer messages, with the same error bounds, for distant hosts."""
