"""A CUDA build takes its GPU at import, so there is nothing to run where there is none."""

import dynet_config
import numpy

MATRIX = numpy.linspace(-1, 1, 16).reshape(4, 4)


def reference():
    return numpy.tanh(MATRIX.dot(MATRIX)).ravel().tolist()


def gpu():
    dynet_config.set_gpu()
    import dynet

    if "GPU" not in str(dynet.available_devices()):
        raise RuntimeError("this DyNet is built without CUDA, and computes on the CPU")
    matrix = dynet.inputTensor(MATRIX)
    return dynet.tanh(matrix * matrix).npvalue().ravel().tolist()
