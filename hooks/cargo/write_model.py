"""Usage: python write_model.py model.pt 0.5 -1 2. Saves a TorchScript model and prints its output."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).eval()
torch.jit.script(model).save(sys.argv[1])
print(model(torch.tensor([float(text) for text in sys.argv[2:]])).tolist())
