"""Usage: python write_checkpoint.py checkpoint.pt"""

import sys

import torch

layers = [{"weight": torch.arange(6.0).reshape(2, 3) * n, "bias": torch.full((2,), -n)} for n in (1.0, 2.0)]
torch.save({"layers": layers, "steps": [torch.tensor([10, 20]), torch.tensor([30])]}, sys.argv[1])
