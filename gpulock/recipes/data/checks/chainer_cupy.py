import chainer


def main():
    cuda = chainer.cuda
    if not cuda.available:
        raise RuntimeError("Chainer could not import CuPy") from cuda._resolution_error
    return f"Chainer finds CuPy {cuda.cupy.__version__}, {'with' if cuda.cudnn_enabled else 'without'} cuDNN"
