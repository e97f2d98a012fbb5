"""The classes around `InferenceSession`, under ONNX Runtime's names."""
