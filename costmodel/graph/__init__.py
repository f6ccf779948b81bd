"""Conversion of ONNX and traced graphs into the layers that the cost model estimates."""
