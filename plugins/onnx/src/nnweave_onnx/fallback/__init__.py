"""Runs the operators that have no place in the IR on `onnx.reference`.

That code trusts its model: a damaged one can make it loop for ever, fill the memory or crash. So it
runs in a worker process, which has limits and can be killed. `node` builds the operator and
`worker` manages the processes; `server` and `kernels` are imported only inside them.
"""
