"""Weights in safetensors files: floats, and the quantized formats that we read ourselves."""
