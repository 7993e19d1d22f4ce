"""Replaces `torch.cuda`, and the parts of torch that would call the driver, for the rest of the process."""

import threading
import time
from contextlib import contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace

import torch

from data_pipelines.transforms import crops
from tests.support import cpu_varlen
from tests.support.pretend_cuda import backward, ledger, tensors

gpu = SimpleNamespace(name="Pretended GPU", capability=(9, 0), total_memory=80 << 30)
"""Set its `capability` below (8, 0) for a GPU without bf16 and flash attention."""

_thread = threading.local()
_libraries = []


class Stream:
    """All work is done at once, so streams have nothing to order."""

    device = tensors.CUDA

    def __init__(self, device=None, priority=0):
        pass

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        ledger.record(ledger.SYNC)

    def is_capturing(self):
        return False


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._seconds = None

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        ledger.record(ledger.SYNC)

    def elapsed_time(self, end):
        return 1000 * (end._seconds - self._seconds)


_DEFAULT_STREAM = Stream()


def install():
    torch._C._ensureCUDADeviceGuardSet()
    torch.backends.cudnn.enabled = False
    # `module.to` must keep each parameter's identity, as it does on a GPU, although the class changes.
    torch.__future__.set_swap_module_params_on_conversion(True)
    _replace_cuda_module()
    _replace_attention()
    crops._has_resize_kernel = lambda _device: False  # Triton would read the device's memory itself.
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = tensors.pin_memory, tensors.is_pinned
    torch.tensor, torch.as_tensor = _made_on_host(torch.tensor), _made_on_host(torch.as_tensor)
    torch.autograd._engine_run_backward = backward.run_backward
    threading.Thread.start = _in_device_mode(threading.Thread.start)
    tensors.DeviceMode().__enter__()


def _replace_cuda_module():
    constants = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "default_stream": _DEFAULT_STREAM,
        "is_current_stream_capturing": False,
        "get_device_name": gpu.name,
        "get_device_properties": gpu,
        "mem_get_info": (gpu.total_memory, gpu.total_memory),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats", "manual_seed_all"]),
    }
    for name, value in constants.items():
        setattr(torch.cuda, name, _returning(value))
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.stream = Stream, Event, _using_stream
    torch.cuda.device = nullcontext
    torch.cuda.current_stream = torch.accelerator.current_stream = _current_stream
    torch.cuda.synchronize = lambda device=None: ledger.record(ledger.SYNC)
    torch.cuda.get_device_capability = lambda device=None: gpu.capability
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or gpu.capability >= (8, 0)
    # The device's random numbers come from the CPU's generator.
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.accelerator.current_device_index = _returning(0)
    torch.accelerator.set_device_index = _returning(None)


def _returning(value):
    return lambda *args, **kwargs: value


def _current_stream(device=None):
    return getattr(_thread, "stream", _DEFAULT_STREAM)


@contextmanager
def _using_stream(stream):
    before = _current_stream()
    _thread.stream = stream or before
    try:
        yield
    finally:
        _thread.stream = before


def _replace_attention():
    """torch asks the driver which attention kernel to use."""

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        assert query.dtype == key.dtype == value.dtype
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        with torch.autocast("cuda", enabled=False):
            arguments = query, key, value, attn_mask, dropout_p, is_causal
            return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **options)[0]

    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", attention, "AutogradCUDA")
    _libraries.extend([library, cpu_varlen.register()])  # A library's kernels last as long as it does.


def _made_on_host(factory):
    """Tensors of Python data are built, pinned and copied out of the dispatch mode's sight."""

    @wraps(factory)
    def make(data, dtype=None, device=None, pin_memory=False, **options):
        tensor = factory(data, dtype=dtype, **options)
        if pin_memory:
            tensor = tensor.pin_memory()
        return tensor if device is None else tensor.to(device)

    return make


def _in_device_mode(start):
    """A dispatch mode holds for one thread."""

    def start_in_mode(thread):
        run = thread.run

        def run_in_mode():
            with tensors.DeviceMode():
                run()

        thread.run = run_in_mode
        start(thread)

    return start_in_mode
