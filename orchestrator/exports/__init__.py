"""Export to ONNX and ExecuTorch, with int8 quantization and a parity check in each runtime."""
