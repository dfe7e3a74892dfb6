"""Compile a model ahead of time, and print its output: python export_model.py model.pt2 0.5 -1 2"""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).eval()
inputs = torch.tensor([[float(word) for word in sys.argv[2:]]])

with torch.no_grad():
    exported = torch.export.export(model, (inputs,))
    # Weights that are built as assembly make the model ask for an executable stack, which glibc 2.41 refuses.
    options = {"aot_inductor.use_consts_asm_build": False}
    torch._inductor.aoti_compile_and_package(exported, package_path=sys.argv[1], inductor_configs=options)
    print(model(inputs)[0].tolist())
