"""Runs the operators that have no place in the IR on `onnx.reference`.

That code trusts its model: a damaged one can make it loop for ever, fill the memory or crash. So it
runs in a worker process, which has limits and can be killed.

In the user's process, `node` builds the operator unless `trust` forbids it, `inference` finds its
types, `lists` holds the few operators that need no worker, and `worker` manages the processes. In
a worker, `server` calls the functions of `tasks`, which prefer our `kernels` to the stock ones.
"""
