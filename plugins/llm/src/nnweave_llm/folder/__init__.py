"""Reads the folders that ONNX Runtime GenAI's builder and optimum write."""

GENAI_CONFIG = "genai_config.json"
CONFIG_FILES = GENAI_CONFIG, "config.json"
