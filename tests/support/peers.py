"""Runs a model file in nnweave or in another runtime, through one interface.

Each starter returns `run(arrays) -> arrays`. With `shapes` the runtime may fix the inputs' sizes;
without, they stay as the file has them. Imports wait, so that start-up can be timed.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def start_nnweave(path, shapes=None, threads=1, **options):
    import nnweave

    session = nnweave.load(path, threads=threads, **options)
    return lambda arrays: session.run(*arrays).values()


def start_litert(path, shapes=None, threads=1):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    sources = [detail["index"] for detail in interpreter.get_input_details()]
    results = [detail["index"] for detail in interpreter.get_output_details()]
    for index, shape in zip(sources, shapes or (), strict=False):
        interpreter.resize_tensor_input(index, shape)
    interpreter.allocate_tensors()

    def run(arrays):
        for index, array in zip(sources, arrays, strict=False):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return run


def start_onnxruntime(path, shapes=None, threads=1):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [source.name for source in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=False)))


def start_openvino(path, shapes=None, threads=1):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({index: list(shape) for index, shape in enumerate(shapes)})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # it would otherwise drop to bfloat16 where it can
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True).to_tuple()


def start_onert(path, shapes=None, threads=1):
    import onert

    os.environ["NUM_THREADS"] = str(threads)
    return onert.infer.session(str(path), "cpu").infer


STARTERS = {
    "nnweave": start_nnweave,
    "litert": start_litert,
    "onnxruntime": start_onnxruntime,
    "openvino": start_openvino,
    "onert": start_onert,
}
MODULES = {name: name for name in STARTERS} | {"litert": "ai_edge_litert"}
HOME_RUNTIME = {"tflite": "litert", "onnx": "onnxruntime", "circle": "onert"}
"""The runtime that defines each format's meaning."""
