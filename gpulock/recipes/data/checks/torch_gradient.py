import torch


def gradient(device):
    images = torch.linspace(-1, 1, 72).reshape(1, 2, 6, 6).to(device)
    filters = torch.linspace(0, 0.2, 36).reshape(2, 2, 3, 3).to(device).requires_grad_()
    features = torch.nn.functional.conv2d(images, filters).tanh().reshape(4, 8)
    features.mm(features.t()).sum().backward()
    return filters.grad.flatten().tolist()


def cpu():
    return gradient("cpu")


def gpu():
    torch.cuda.init()  # raises with the reason, where is_available() only says no
    return gradient("cuda")
