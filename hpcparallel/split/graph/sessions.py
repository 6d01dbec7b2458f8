"""ONNX Runtime sessions on a rank's device."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime

from ...device import blocks
from ...dtypes import Array
from ...errors import ArgumentError, DeviceError, Error, UnsupportedError
from .nodes import Graph, is_inline

_CPU = "CPUExecutionProvider"
_PROVIDERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    # TF32 would round convolutions to 10 bits, and searching for algorithms would be done for every tile.
    "cuda": (
        "CUDAExecutionProvider",
        "onnxruntime-gpu",
        {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"},
    ),
    "ascend": ("CANNExecutionProvider", "onnxruntime-cann", {}),
}
_ONLY_FATAL = 4  # failures are raised, so a log would only repeat them on every rank


class SessionConfig:
    """A device, and the threads that a rank may use."""

    def __init__(self, device: str = "cpu", threads: int = 1) -> None:
        self.threads, self.provider = threads, _CPU
        self.settings: dict[str, Any] = {}
        if isinstance(device, str) and (kind := device.partition(":")[0]) in _PROVIDERS:
            self.provider, package, self.settings = _PROVIDERS[kind]
            if self.provider not in (present := onnxruntime.get_available_providers()):
                raise DeviceError(
                    f"device={device!r} needs ONNX Runtime's {self.provider}, but this build has only "
                    f"{', '.join(present)}.\nInstall {package} in place of onnxruntime, or use device='cpu'."
                )
        self.device = blocks.resolve(device)
        if self.provider != _CPU:
            self.settings = self.settings | {"device_id": int(self.device.partition(":")[2])}


class Session:
    """An ONNX Runtime session for one model.

    `constants` are the ones that `Graph.model_of` was given, and `what` names the model in errors.
    """

    def __init__(
        self, config: SessionConfig, model: onnx.ModelProto, constants: Mapping[str, Array], what: str
    ) -> None:
        self._what = what
        options = _options(config.threads)
        self._weights = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
            for name, array in constants.items()
            if not is_inline(array)
        }
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        with self._reporting():
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(),
                options,
                [(config.provider, config.settings)],
                enable_fallback=False,
                # A plan dequantises the weights of a QDQ model. This would quantise them anew, differently.
                disabled_optimizers=["WeightBiasQuantization"],
            )
        if config.provider not in self._session.get_providers():
            raise DeviceError(
                f"ONNX Runtime could not start its {config.provider} on {config.device}.\n"
                "Check that the vendor's libraries are the versions that it was built for."
            )
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = _ONLY_FATAL
        if config.device.startswith("cuda"):  # on CUDA, each session has an arena of its own
            self._run_options.add_run_config_entry(
                "memory.enable_memory_arena_shrinkage", f"gpu:{config.settings['device_id']}"
            )

    def run(self, feeds: Mapping[str, Array]) -> list[Any]:
        with self._reporting():
            return list(self._session.run(None, feeds, self._run_options))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise ArgumentError(f"ONNX Runtime can't run {self._what} on this input: {error}") from error


def check_graph(graph: Graph) -> None:
    """Raise unless ONNX Runtime would load the whole model."""
    with graph.source.decoding():
        model = graph.outline()
    if not model.graph.output:
        return
    options = _options(1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, [_CPU], enable_fallback=False)
    except Exception as error:
        if type(error).__name__ == "NotImplemented":
            raise UnsupportedError(
                f"ONNX Runtime {onnxruntime.__version__} can't run {graph.source.name}: {error}\n"
                "Export the model with another operator set or dtype."
            ) from error
        raise graph.source.damaged(f"ONNX Runtime {onnxruntime.__version__} refuses it. {error}") from error


def _options(threads: int) -> Any:
    _share_an_arena()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = _ONLY_FATAL
    options.enable_mem_pattern = False  # with it, a second run would allocate everything again
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the next session needs the cores
    return options


@functools.cache
def _share_an_arena() -> None:
    """Register one memory arena for all sessions.

    They run one after another, so one tile's memory serves them all.
    """
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with contextlib.suppress(RuntimeError):  # the program has registered its own, which is just as good
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))
