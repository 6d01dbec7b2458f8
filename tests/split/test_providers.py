"""What the vendors' providers are given. The CPU stands in for them."""

import fake_acl
import onnx
import onnxruntime
import pytest
from networks import Net, assert_same_result, chain, in_columns, noise, one_process
from random_networks import RandomNet

import hpcparallel as hp
from hpcparallel.device import blocks

pytestmark = pytest.mark.mpi

SESSION = onnxruntime.InferenceSession


@pytest.fixture
def given(monkeypatch, tmp_path_factory):
    """The nodes that a vendor's provider would get, after the optimisations that all providers share."""
    nodes, path = [], str(tmp_path_factory.mktemp("optimised") / f"{hp.world().rank}.onnx")

    class Session(SESSION):
        def __init__(self, model, options, providers=("CPUExecutionProvider",), **others):
            self.asked = providers[0] if isinstance(providers[0], str) else providers[0][0]
            if is_vendors := self.asked != "CPUExecutionProvider":
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
                options.optimized_model_filepath = path
            super().__init__(model, options, ["CPUExecutionProvider"], **others)
            if is_vendors:
                nodes.extend(onnx.load(path, load_external_data=False).graph.node)

        def get_providers(self):
            return [self.asked]

        def run(self, names, feeds, options=None):
            return super().run(names, feeds)  # the options name a GPU's arena

    resolve = blocks.resolve
    monkeypatch.setattr(blocks, "resolve", lambda name: "cuda:0" if name == "cuda" else resolve(name))
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CANNExecutionProvider"]
    )
    return nodes


def pads_of(nodes, op):
    """Return the heads and tails of each node of an operator."""
    found = []
    for node in nodes:
        if node.op_type == op:
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            assert attributes.get("auto_pad", b"NOTSET") == b"NOTSET"
            assert "output_shape" not in attributes
            pads = attributes.get("pads", [])
            found.append((pads[: len(pads) // 2], pads[len(pads) // 2 :]))
    return found


@pytest.mark.parametrize("case", range(12))
def test_cuda_gets_transposed_convolutions_with_even_pads(world, monkeypatch, given, case):
    net = RandomNet(100 * world.size + case, layers=1, kinds=["transpose"])
    in_columns(monkeypatch, (2, 2, 2, 2) if case % 4 == 3 else ())
    mode, tile = ("H", "W", "COUT", "H")[case % 4], (None, 1, 3)[case % 3] if case % 4 != 3 else None
    model = hp.SplitModel(net.onnx, mode=mode, tile=tile, device="cuda")
    assert_same_result(model, one_process(net.onnx, net.x), net.x)
    pads = pads_of(given, "ConvTranspose")
    assert any(world.comm.allgather(bool(pads)))
    assert all(heads == tails for heads, tails in pads)


def test_a_decoder_is_cropped_between_its_layers(world, given):
    net, x = Net(), noise(1, 2, 11, 5)
    y = net.input(x.shape)
    for size, padding in [(4, {"pads": [1] * 4}), (3, {"pads": [1] * 4, "output_padding": [1, 1]})]:
        y = net.op("Relu", net.conv(y, 2, 2, (size, size), transposed=True, strides=[2, 2], **padding))
    proto = net.model(y)
    assert_same_result(hp.SplitModel(proto, device="cuda", tile=5), one_process(proto, x), x)
    assert {heads == tails for heads, tails in pads_of(given, "ConvTranspose")} == {True}


def test_other_devices_get_no_extra_crop(world, given):
    net, x = Net(), noise(1, 2, 16, 5)
    proto = net.model(net.conv(net.input(x.shape), 2, 2, transposed=True, strides=[2, 2], pads=[1, 1, 0, 0]))
    with fake_acl.installed():
        assert_same_result(hp.SplitModel(proto, device="ascend"), one_process(proto, x), x)
    assert [node.op_type for node in given] == ["ConvTranspose"]


@pytest.mark.parametrize(
    ("op", "attributes", "is_wrong"),
    [
        ("AveragePool", {"pads": [1] * 4}, True),
        ("AveragePool", {"pads": [1] * 4, "count_include_pad": 1}, True),
        ("AveragePool", {"auto_pad": "SAME_UPPER"}, True),
        ("AveragePool", {"dilations": [1, 2]}, True),
        ("MaxPool", {"pads": [1] * 4, "dilations": [2, 2]}, True),
        ("AveragePool", {"strides": [2, 2], "ceil_mode": 1, "pads": [0] * 4, "dilations": [1, 1]}, False),
        ("MaxPool", {"pads": [1] * 4}, False),
        ("MaxPool", {"dilations": [2, 2]}, False),
        ("LpPool", {"pads": [1] * 4}, False),
    ],
)
def test_pools_that_an_old_cuda_provider_gets_wrong_are_refused(
    world, monkeypatch, given, op, attributes, is_wrong
):
    net, x = Net(), noise(1, 2, 16, 7)
    proto = net.model(net.op(op, net.input(x.shape), kernel_shape=[3, 3], **attributes))
    device = "cuda" if world.rank == world.size - 1 else "cpu"
    for version, name in [
        ("1.28.0", device),
        ("1.29.0", device),
        ("1.100.0.dev1", device),
        ("1.28.0", "cpu"),
    ]:
        monkeypatch.setattr(onnxruntime, "__version__", version)
        if is_wrong and version == "1.28.0" and any(world.comm.allgather(name == "cuda")):
            with pytest.raises(hp.DeviceError, match=rf"(?s)1\.28\.0 .*{op}.*onnxruntime-gpu>=1\.29"):
                hp.SplitModel(proto, device=name)
        else:
            assert_same_result(hp.SplitModel(proto, device=name), one_process(proto, x), x)


@pytest.mark.parametrize("version", ["1.28.0", "1.29.0"])
def test_an_old_cuda_provider_is_not_given_a_pad_as_part_of_a_pool(world, monkeypatch, given, version):
    """PyTorch has exported a padded average in this form."""
    monkeypatch.setattr(onnxruntime, "__version__", version)
    net, x = Net(), noise(1, 2, 16, 7)
    padded = net.op("Pad", net.input(x.shape), net.constant([0, 0, 1, 1] * 2), net.constant(0, "f4"))
    proto = net.model(net.op("AveragePool", padded, kernel_shape=[3, 3], count_include_pad=1))
    assert_same_result(hp.SplitModel(proto, device="cuda", tile=4), one_process(proto, x), x)
    is_fused = any(any(heads + tails) for heads, tails in pads_of(given, "AveragePool"))
    assert is_fused == (version == "1.29.0")


def test_the_users_ascend_context_outlasts_the_cann_provider(world, monkeypatch, given):
    net, x = chain([3, 2]), noise(1, 3, 9, 5)
    expected, session = one_process(net, x), onnxruntime.InferenceSession

    def setting_the_device(method):
        def call(self, *arguments, **options):
            result = method(self, *arguments, **options)
            if self.asked == "CANNExecutionProvider":
                assert (acl.set_device(0), acl.reset_device(0)) == (0, 0)
            return result

        return call

    for name in ("__init__", "run"):
        monkeypatch.setattr(session, name, setting_the_device(getattr(session, name)))
    with fake_acl.installed() as acl:
        acl.init()
        context, _ = acl.create_context(1)
        assert_same_result(hp.SplitModel(net, device="ascend:0"), expected, x)
        assert acl.get_context() == (context, 0)
        acl.destroy_context(context)
