import torch
import torchvision


def kept_boxes(device):
    boxes = torch.tensor([[0.0, 0, 4, 4], [1, 0, 4, 4], [5, 5, 9, 9]], device=device)
    return torchvision.ops.nms(boxes, torch.tensor([0.5, 0.9, 0.7], device=device), 0.5).tolist()


def cpu():
    return kept_boxes("cpu")


def gpu():
    return kept_boxes("cuda")
