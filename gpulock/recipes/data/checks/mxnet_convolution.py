import mxnet
import numpy


def convolution(context):
    images = mxnet.nd.array(numpy.linspace(-1, 1, 72).reshape(1, 2, 6, 6), context)
    filters = mxnet.nd.array(numpy.linspace(0, 0.2, 36).reshape(2, 2, 3, 3), context)
    features = mxnet.nd.Convolution(images, filters, kernel=(3, 3), num_filter=2, no_bias=True).tanh().reshape((4, 8))
    return mxnet.nd.dot(features, features.T).asnumpy().ravel().tolist()


def cpu():
    return convolution(mxnet.cpu())


def gpu():
    return convolution(mxnet.gpu())
