"""Size and memory checks for a network, and the selection of its device and thread count."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import torch
from torch import Tensor

from rangeline.shared.allocator import reuse_freed_memory
from rangeline.shared.errors import InvalidInputError
from rangeline.training.architectures import Architecture
from rangeline.training.networks.base import Network
from rangeline.training.trainer.memory import get_available_bytes

MAX_GRAPH_BYTES: Final = 2**31
_WEIGHT_COPY_COUNT: Final = 6
"""The weights, gradients and two optimiser moments, plus two copies for checkpoints or export."""
_MIN_MULTITHREADED_PARAMETER_COUNT: Final = 1_000_000
"""For smaller networks, synchronisation overhead outweighs the gain from more threads."""
_GIB: Final = 2**30


class TooLargeError(InvalidInputError):
    """The network exceeds the available memory or the ONNX file size limit."""


def require_exportable(architecture: Architecture, class_count: int) -> int:
    """Return the weights' size in bytes; raise `TooLargeError` if ONNX cannot store them.

    The network is built on the meta device, so no weights are allocated.
    """
    with torch.device("meta"):
        weights = architecture.build_network(class_count).state_dict().values()
    weight_bytes = sum(tensor.nbytes for tensor in weights)
    if weight_bytes >= MAX_GRAPH_BYTES:
        raise TooLargeError(
            f"{architecture.name} would have {weight_bytes / _GIB:.1f} GiB of weights, but an ONNX "
            "file must be under 2 GiB. Choose a smaller network."
        )
    return weight_bytes


def require_memory(architecture: Architecture, weight_bytes: int, batch_bytes: int = 0) -> None:
    """Raise `TooLargeError` if training would need more memory than is available.

    `batch_bytes` is the size of one batch's activations. The check precedes allocation because the
    Linux OOM killer ends a process without an error message.
    """
    required_bytes, available_bytes = (
        _WEIGHT_COPY_COUNT * weight_bytes + batch_bytes,
        get_available_bytes(),
    )
    if required_bytes > available_bytes:
        raise _create_memory_error(
            architecture,
            f"it needs about {required_bytes / _GIB:.1f} GiB, but {available_bytes / _GIB:.1f} GiB "
            "are available",
        )


def measure_activation_bytes(network: Network, input_shape: tuple[int, ...]) -> int:
    """Return the bytes saved for the backward pass per sample, measured on a batch of two."""
    weight_addresses = {
        parameter.untyped_storage().data_ptr() for parameter in network.parameters()
    }
    saved_bytes_by_address: dict[int, int] = {}

    def record_saved_tensor(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weight_addresses:
            saved_bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        network.eval()(torch.zeros(2, *input_shape))
    return sum(saved_bytes_by_address.values()) // 2


def select_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@contextmanager
def manage_resources(architecture: Architecture, network: Network) -> Iterator[None]:
    """Tune the allocator and thread count for `network` while the context is active.

    A failed allocation is re-raised as `TooLargeError`. The allocator settings persist afterwards.
    """
    # By default glibc returns each step's tensors to the kernel, which takes a quarter of the time.
    reuse_freed_memory(trim_threshold_bytes=256 << 20, single_arena=False)
    previous_thread_count = torch.get_num_threads()
    if (
        sum(parameter.numel() for parameter in network.parameters())
        < _MIN_MULTITHREADED_PARAMETER_COUNT
    ):
        torch.set_num_threads(1)
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error):
            raise _create_memory_error(architecture, "an allocation failed") from None
        raise
    finally:
        torch.set_num_threads(previous_thread_count)


def _create_memory_error(architecture: Architecture, cause: str) -> TooLargeError:
    return TooLargeError(
        f"{architecture.name} does not fit in memory: at batch size "
        f"{architecture.recipe.batch_size}, {cause}. Lower `batch_size`, or choose a smaller "
        "network."
    )
