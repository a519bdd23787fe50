"""GPUs, by their data-sheet figures."""

import re
from dataclasses import dataclass, replace

from capacity.plan.errors import PlanError

GIB = 2**30
# One direction of a x16 link, in GB/s.
_PCIE_4 = 32.0
_PCIE_5 = 64.0


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    memory_gib: float  # what CUDA can use, which is less than the figure on the box
    bandwidth_gb_s: float
    tflops: float  # dense 16-bit tensor rate with 32-bit accumulation: no sparsity
    link_gb_s: float = _PCIE_4  # to its neighbours, in one direction
    narrowest_float_bits: int = 16  # each halving doubles the tensor rate
    geforce: bool = False

    @property
    def has_fast_link(self) -> bool:
        return self.link_gb_s > _PCIE_5

    @property
    def rocm(self) -> bool:
        return self.name.startswith("mi3")

    @property
    def is_sm100(self) -> bool:
        """The data centre's Blackwell cards, and not the RTX ones."""
        return self.name.startswith(("b200", "b300"))

    @property
    def default_limits(self) -> tuple[int, int]:
        """vLLM's default `max_num_seqs` and `max_num_batched_tokens` on this GPU."""
        if self.memory_gib >= 160:
            return 1024, 16384
        if self.memory_gib >= 70 and not self.name.startswith("a100"):
            return 1024, 8192
        return 256, 2048


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("b300", 267.7, 8000, 2250, 900, 4),
        Gpu("b200", 178.4, 8000, 2250, 900, 4),
        Gpu("h200", 139.8, 4800, 989, 450, 8),
        Gpu("h100", 79.19, 3350, 989, 450, 8),
        Gpu("h100-nvl", 93.1, 3900, 835, _PCIE_5, 8),  # its bridge joins pairs only
        Gpu("h100-pcie", 79.19, 2000, 756, _PCIE_5, 8),
        Gpu("h20", 95.0, 4000, 148, 450, 8),
        Gpu("a100", 79.25, 2039, 312, 300),
        Gpu("a100-pcie", 79.25, 1935, 312),
        Gpu("a100-40gb", 39.5, 1555, 312, 300),
        Gpu("l40s", 44.4, 864, 362, _PCIE_4, 8),
        Gpu("l4", 22.0, 300, 121, _PCIE_4, 8),
        Gpu("a40", 44.4, 696, 150),
        Gpu("a10", 22.0, 600, 125),
        Gpu("a10g", 22.0, 600, 70),
        Gpu("t4", 14.6, 320, 65, _PCIE_4 / 2),
        Gpu("mi300x", 192.0, 5300, 1307, 448, 8),
        Gpu("mi325x", 256.0, 6000, 1307, 448, 8),
        Gpu("rtx-pro-6000", 95.0, 1792, 504, _PCIE_5, 4),
        Gpu("rtx-5090", 31.4, 1792, 209.5, _PCIE_5, 4, geforce=True),
        Gpu("rtx-5080", 15.5, 960, 112.6, _PCIE_5, 4, geforce=True),
        Gpu("rtx-4090", 23.5, 1008, 165.2, _PCIE_4, 8, geforce=True),
        Gpu("rtx-4080", 15.6, 717, 97.5, _PCIE_4, 8, geforce=True),
        Gpu("rtx-3090", 23.6, 936, 71, geforce=True),
    )
}
_NAME_NOISE = re.compile(r"nvidia|geforce|amd|rtx|sxm\d?|80\s?gb|hbm3e?|[^a-z0-9]")


def find_gpu(
    name: str | None,
    memory_gib: float | None = None,
    bandwidth_gb_s: float | None = None,
    tflops: float | None = None,
    link_gb_s: float | None = None,
) -> Gpu:
    """A GPU from the table with any figure replaced, or one made of the first three figures."""
    key = _NAME_NOISE.sub("", (name or "").lower())
    known = next((gpu for gpu in GPUS.values() if _NAME_NOISE.sub("", gpu.name) == key), None)
    if known is None:
        if not (memory_gib and bandwidth_gb_s and tflops):
            problem = f"unknown GPU {name!r}" if name else "no GPU given"
            raise PlanError(
                f"{problem}. Give --gpu with one of {', '.join(GPUS)}; or describe yours "
                "to `weir plan` with --gpu-memory-gib, --gpu-bandwidth-gb-s and --gpu-tflops"
            )
        return Gpu(name or "custom", memory_gib, bandwidth_gb_s, tflops, link_gb_s or _PCIE_4)
    changed = replace(
        known,
        memory_gib=memory_gib or known.memory_gib,
        bandwidth_gb_s=bandwidth_gb_s or known.bandwidth_gb_s,
        tflops=tflops or known.tflops,
        link_gb_s=link_gb_s or known.link_gb_s,
    )
    return known if changed == known else replace(changed, name=f"{known.name} (modified)")
