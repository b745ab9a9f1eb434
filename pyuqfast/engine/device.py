"""The widths, the memory budgets and the kernels that suit each kind of device.

The engine asks a `Device` for these. Code that launches a kernel, or that allocates or copies a
tensor, still looks at where its own tensors are.
"""

import importlib.util

import torch

from pyuqfast import _C


class Device:
    """An accelerator that has no kernels of ours, such as Apple's. It runs torch's operators."""

    # Whose kernels run a model: "native" for our C++, "triton" or "torch".
    route = "torch"
    # The meta device computes shapes only, so no result on it can be checked.
    has_numbers = True
    has_graphs = False
    # Whether one product reads several weights, so that q, k and v need not be joined.
    multiplies_weights_apart = False
    # Whether a product in float32 reads 16-bit weights, so that they need no wider copy.
    widens_weights = False

    # More paths than this make a decoding step no more efficient, and only delay the results.
    paths_per_step = 1024
    # These bound the activations of one forward pass, without and with recurrent layers.
    pass_tokens = 4096
    recurrent_pass_tokens = 4096
    # This bounds a chunk of logits. The head's weight is read again for each chunk.
    logits_bytes = 1 << 30
    # The rows of logits that are copied and masked at once, to sum a set of tokens.
    masked_rows = 128
    most_batch_tokens = 1 << 18

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def reads_quantised(self) -> bool:
        """Whether our kernels read quantised weights as they are. Otherwise those are expanded."""
        return False

    def fastest_dtype(self) -> torch.dtype:
        return torch.float32

    def fastest_quantised_dtype(self) -> torch.dtype:
        """Return the default dtype of a model whose weights are quantised."""
        return self.fastest_dtype()

    def row_cost(self, *, is_quantised: bool, is_widened: bool) -> float:
        """Return the time that a further row adds to a step, as a share of a step of one row."""
        return _NEARLY_FREE

    def cache_bytes(self, held_bytes: int, shares: int) -> int:
        """Return the budget of one of `shares` caches. The KV pool already has `held_bytes`."""
        return _FIXED_CACHE_BYTES

    def release_cached_memory(self) -> None:
        """Give the system the memory that torch's allocator holds and does not use."""


class Meta(Device):
    has_numbers = False

    def reads_quantised(self) -> bool:
        """It stands in for a GPU, where costs are counted without one."""
        return why_no_triton(self._device) is None


class Cpu(Device):
    """A CPU gets narrower passes, so that their activations stay in its caches."""

    route = "native"
    multiplies_weights_apart = True
    widens_weights = True

    paths_per_step = 128
    pass_tokens = 1024
    recurrent_pass_tokens = 384  # A recurrent layer has three times the activations.
    logits_bytes = 256 << 20
    masked_rows = 16

    def reads_quantised(self) -> bool:
        return True

    def fastest_dtype(self) -> torch.dtype:
        return torch.bfloat16 if _C.build_info()["cpu_bf16_dot"] else torch.float32

    def fastest_quantised_dtype(self) -> torch.dtype:
        """Eight-bit products need no bfloat16 instructions, and float32 would turn them off."""
        return torch.bfloat16

    def row_cost(self, *, is_quantised: bool, is_widened: bool) -> float:
        """Plain weights give each row a lane that would be idle. The others pay for each row."""
        if is_quantised:
            return _QUANTISED_ROW_COSTS[_C.build_info()["cpu_isa"]]
        return _WIDENED_ROW_COST if is_widened else _NEARLY_FREE


class Cuda(Device):
    route = "triton"
    has_graphs = True

    most_batch_tokens = 1 << 24  # Attention plans count nodes in 32 bits.

    def reads_quantised(self) -> bool:
        return why_no_triton(self._device) is None

    def fastest_dtype(self) -> torch.dtype:
        major_version, _ = torch.cuda.get_device_capability(self._device)
        return torch.bfloat16 if major_version >= _AMPERE else torch.float16

    def cache_bytes(self, held_bytes: int, shares: int) -> int:
        free_in_driver, _ = torch.cuda.mem_get_info(self._device)
        reserved = torch.cuda.memory_reserved(self._device)
        free_in_allocator = reserved - torch.cuda.memory_allocated(self._device)
        available = free_in_driver + free_in_allocator + held_bytes
        return int(_CACHE_SHARE / shares * available)

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()


_NEARLY_FREE = 0.01
_WIDENED_ROW_COST = 0.2
_QUANTISED_ROW_COSTS = {"avx512": 0.2, "avx2": 0.35, "baseline": 0.5}
_FIXED_CACHE_BYTES = 4 << 30
# Caches get this share of a GPU's free memory. The rest is for hidden rows, activations and logits.
_CACHE_SHARE = 0.7
_AMPERE = 8
_BY_TYPE: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "meta": Meta}


def why_no_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_device_capability(device) < (_AMPERE, 0)
    ):
        return "our Triton kernels need an NVIDIA GPU of the Ampere generation or later"
    return None


def device_of(device: torch.device) -> Device:
    return _BY_TYPE.get(device.type, Device)(device)
