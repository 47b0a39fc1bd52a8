"""Triton kernels. Upper-case arguments are fixed at compile time, and so is a pointer of None.

With `HOPPER`, a kernel starts while earlier ones still run (programmatic dependent launch). Until
it has called `await_inputs` it writes nothing, and reads only what no kernel of the step writes:
weights, work lists, page tables, and KV of earlier steps. Some program makes that call even when
there is nothing to do, because the kernel after it waits for this kernel alone. After a kernel that
calls `await_all_earlier` instead, what the ones before it wrote may be read early too.
"""
