"""PyTorch models, through PyTorch's own ONNX exporter."""
