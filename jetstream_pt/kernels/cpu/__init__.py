"""The CPU back end: C++ kernels whose results do not depend on the batch."""
