"""Reads the folders that ONNX Runtime GenAI's builder and optimum write."""
