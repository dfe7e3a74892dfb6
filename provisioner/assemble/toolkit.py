"""Fill the tree that serves as CUDA_HOME."""

from __future__ import annotations

from pathlib import Path

from provisioner.assemble.fetcher import EVERYTHING, Fetcher, collect
from provisioner.assemble.layouts import toolkit_layout
from provisioner.assemble.tree import StagedTree
from provisioner.errors import IntegrityError
from provisioner.model.plan import Plan
from provisioner.store.facts import Facts


def fill_toolkit(fetcher: Fetcher, plan: Plan, root: Path) -> None:
    tree = StagedTree(root)
    for unpacked in collect(fetcher.start(part, toolkit_layout, EVERYTHING) for part in plan.compiler):
        tree.add(unpacked)
    if "bin/nvcc" not in tree:
        names = ", ".join(part.filename for part in plan.compiler)
        raise IntegrityError(f"None of {names} holds nvcc.", "Install a CUDA toolkit and set CUDA_HOME.")
    tree.add_link_names()
    tree.add_driver_stub(plan.platform)
    tree.link("lib64", "lib")
    tree.finish(Facts(plan, "nvcc", list(tree.artifacts.values()), tree.sizes(("bin/", "lib/", "nvvm/"))))
