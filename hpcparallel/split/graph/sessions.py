"""ONNX Runtime sessions on a rank's device."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime

from ...device import blocks
from ...device.backends.ascend_calls import keeping_context
from ...dtypes import Array
from ...errors import ArgumentError, DeviceError, Error, UnsupportedError
from .nodes import Graph, Node, is_inline

_CPU, _CUDA, _CANN = "CPUExecutionProvider", "CUDAExecutionProvider", "CANNExecutionProvider"
_PROVIDERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    # TF32 would round convolutions to 10 bits, and searching for algorithms would be done for every tile.
    "cuda": (_CUDA, "onnxruntime-gpu", {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}),
    "ascend": (_CANN, "onnxruntime-cann", {}),
}
_CUDA_POOLS_RIGHTLY = (1, 29)  # before, it drops an average's end pads, and misplaces dilated windows
_ONLY_FATAL = 4  # failures are raised, so a log would only repeat them on every rank


class SessionConfig:
    """A device, and the threads that a rank may use."""

    def __init__(self, device: str = "cpu") -> None:
        self.threads, self.provider = 1, _CPU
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

    @property
    def needs_even_pads(self) -> bool:
        """Whether a ConvTranspose runs on the device only if its pads are the same at both ends."""
        return self.provider == _CUDA

    @property
    def pools_wrongly(self) -> bool:
        version = tuple(map(int, re.findall(r"\d+", onnxruntime.__version__)[:2]))
        return self.provider == _CUDA and version < _CUDA_POOLS_RIGHTLY

    def require_support(self, graph: Graph) -> None:
        """Raise if the device would give wrong results for a tile of the model."""
        if self.pools_wrongly and (node := next(filter(_is_pooled_wrongly, graph.nodes), None)):
            least = ".".join(map(str, _CUDA_POOLS_RIGHTLY))
            raise DeviceError(
                f"On CUDA, ONNX Runtime {onnxruntime.__version__} gives wrong results for {node}, "
                f"because of its pads or dilations.\nInstall onnxruntime-gpu>={least}, or use device='cpu'."
            )


class Session:
    """An ONNX Runtime session for one model.

    `constants` are the ones that `Graph.model_of` was given, and `what` names the model in errors.
    """

    def __init__(
        self, config: SessionConfig, model: onnx.ModelProto, constants: Mapping[str, Array], what: str
    ) -> None:
        self._what = what
        # The CANN provider sets the thread's device when it starts, and at every run.
        self._guard = keeping_context if config.provider == _CANN else contextlib.nullcontext
        # A plan dequantises the weights of a QDQ model. This would quantise them anew, differently.
        disabled = ["WeightBiasQuantization"]
        if config.pools_wrongly:
            disabled.append("Pad_Fusion")  # it would give pads to a pool that has none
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
                disabled_optimizers=disabled,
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
            with self._guard():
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


def _is_pooled_wrongly(node: Node) -> bool:
    if node.op not in ("AveragePool", "MaxPool"):
        return False
    # Pads that are even in the model are uneven in an edge tile.
    is_padded = any(node.get("pads", ())) or node.get("auto_pad", "").startswith("SAME")
    is_dilated = any(step > 1 for step in node.get("dilations", ()))
    return is_padded or is_dilated if node.op == "AveragePool" else is_padded and is_dilated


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
