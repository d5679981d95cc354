"""Runs attention over inputs of varying length with ONNX Runtime's CUDA provider. Needs onnxruntime-gpu and onnx."""

import numpy as np
import onnx.parser
import onnxruntime

import warmalloc

WIDTH = 64
MODEL = f"""
<ir_version: 10, opset_import: ["": 20]>
attention (float[batch, length, {WIDTH}] x) => (float[batch, length, {WIDTH}] y) {{
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, keys)
    weights = Softmax(scores)
    y = MatMul(weights, x)
}}
"""


def open_session(options: dict[str, str]) -> onnxruntime.InferenceSession:
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    return onnxruntime.InferenceSession(model, providers=[("CUDAExecutionProvider", options)])


def infer(session: onnxruntime.InferenceSession, length: int) -> np.ndarray:
    return session.run(["y"], {"x": np.ones((16, length, WIDTH), np.float32)})[0]


if __name__ == "__main__":
    session = open_session(warmalloc.onnxruntime.provider_options(device=0))
    for length in range(256, 4097, 256):
        infer(session, length)
    print(f"{warmalloc.max_reserved() >> 20} MiB reserved for {warmalloc.max_allocated() >> 20} MiB")
