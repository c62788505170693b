import chainer
import numpy


def gradient(xp):
    images = xp.asarray(numpy.linspace(-1, 1, 72, dtype="float32").reshape(1, 2, 6, 6))
    filters = chainer.Variable(xp.asarray(numpy.linspace(0, 0.2, 36, dtype="float32").reshape(2, 2, 3, 3)))
    features = chainer.functions.tanh(chainer.functions.convolution_2d(images, filters)).reshape(4, 8)
    chainer.functions.sum(chainer.functions.matmul(features, features.T)).backward()
    return filters.grad.ravel().tolist()


def cpu():
    return gradient(numpy)


def gpu():
    chainer.cuda.check_cuda_available()
    return gradient(chainer.cuda.cupy)
