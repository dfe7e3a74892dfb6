"""Usage: python export_model.py model.pt 0.5 -1 2. Saves a Faster R-CNN as TorchScript and prints its boxes."""

import sys

import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn


class Detector(torch.nn.Module):
    """Takes three numbers and paints a picture of them, so that the example needs no image file."""

    def __init__(self):
        super().__init__()
        sizes = {"min_size": 128, "max_size": 128, "rpn_post_nms_top_n_test": 50, "box_detections_per_img": 8}
        self.network = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=3, **sizes)

    def forward(self, colours):
        waves = torch.arange(128 * 128, device=colours.device).reshape(1, 128, 128) / 37
        _, detections = self.network([torch.sin(waves * colours.reshape(3, 1, 1)).abs()])
        return detections[0]["boxes"].flatten()


torch.manual_seed(0)
model = torch.jit.script(Detector().eval())
model.save(sys.argv[1])
with torch.no_grad():
    print(model(torch.tensor([float(text) for text in sys.argv[2:]])).tolist())
