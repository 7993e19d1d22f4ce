"""What the ONNX exporters share. `builder` and `resizing` need the `onnx` extra as soon as they are imported."""
