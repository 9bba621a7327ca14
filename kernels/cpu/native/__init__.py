"""The kernels' Numba source, imported only when the disk cache lacks their machine code.

Each result is a fixed chain of float32 operations on inputs that belong to its own sequence. Tiles, threads
and the width of the hardware's vectors decide only when and where those operations run. So: no fastmath, no
maths library, explicit FMA, and reductions over `LANES` logical lanes on every machine.

Addresses are plain integers, and strides are in bytes. A kernel does one task of an operation, called as
`kernel(arguments, first_row, end_row, column, scratch)`; `records.OPERATION` says how tasks are cut.
"""
