"""Networks as standard ONNX. See docs/onnx.md."""

from nnet.export.model import export_onnx

__all__ = ["export_onnx"]
