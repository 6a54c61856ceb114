"""Layers for fp32 on a processor with AVX2 and no AVX-512, on kernels that are compiled as they are needed."""
