import dynet
import numpy

MATRIX = numpy.linspace(-1, 1, 16).reshape(4, 4)


def reference():
    return numpy.tanh(MATRIX.dot(MATRIX)).ravel().tolist()


def cpu():
    matrix = dynet.inputTensor(MATRIX)
    return dynet.tanh(matrix * matrix).npvalue().ravel().tolist()
