"""Train a small classifier on two interleaved spirals, on the GPU if there is one."""

import chainer
import numpy as np
from chainer import functions, links


def spirals(count=600):
    random = np.random.RandomState(0)
    labels = random.randint(2, size=count)
    radius = random.uniform(0.2, 1, count)
    angle = 6 * radius + np.pi * labels + random.normal(0, 0.1, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return points.astype(np.float32), labels.astype(np.int32)


def has_gpu():
    cuda = chainer.backends.cuda
    try:
        return cuda.available and cuda.cupy.cuda.runtime.getDeviceCount() > 0
    except RuntimeError:  # CuPy is installed and the driver is not, as on a login node
        return False


def main():
    np.random.seed(0)
    layers = chainer.Sequential(links.Linear(64), functions.tanh, links.Linear(64), functions.relu, links.Linear(2))
    model = links.Classifier(layers)
    on_gpu = has_gpu()
    device = chainer.get_device("@cupy:0" if on_gpu else "@numpy")
    model.to_device(device)
    optimizer = chainer.optimizers.Adam(0.02).setup(model)
    points, labels = map(device.send, spirals())
    print(f"Chainer {chainer.__version__} on the {'GPU' if on_gpu else 'CPU'}")
    for step in range(1, 301):
        optimizer.update(model, points, labels)
        if step % 100 == 0:
            print(f"step {step}: loss {float(model.loss.array):.3f}, accuracy {float(model.accuracy.array):.2f}")


if __name__ == "__main__":
    main()
