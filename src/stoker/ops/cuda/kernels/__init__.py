"""Triton kernels. Upper-case arguments are fixed at compile time, and so is a pointer of None.

With `HOPPER`, a kernel starts while earlier ones still run (programmatic dependent launch). Until
it has called `await_inputs` it writes nothing, and reads only what no kernel of the step writes:
weights, work lists, page tables, and KV of earlier steps. Every program makes that call, even one
with nothing to do, because the kernel after it waits for this kernel alone.
"""
