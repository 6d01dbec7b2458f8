"""Programs that call pyACL themselves, beside hpcparallel."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import fake_acl
import numpy as np
import pytest

import hpcparallel as hp
from hpcparallel.device import DeviceTensor, Stream, blocks, devices, pool_of

ARRAY = np.arange(48, dtype="u1").reshape(6, 8)


class User:
    """The user's own calls, which must all succeed."""

    def __init__(self, acl):
        self.acl = acl

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.acl.module.rt, name)(*arguments)
            *values, status = result if isinstance(result, tuple) else (result,)
            assert status == 0, name
            return values[0] if values else None

        return call

    @property
    def context(self):
        return self.acl.get_context()[0] or None

    def fill(self, tensor, byte):
        """Launch a kernel in the current context, and check that the next copy waits for it."""
        self.acl.launch_fill(tensor.address, tensor.nbytes, byte, tensor.stream.handle)
        assert set(tensor[:, 1:3].to_host().ravel()) == {byte}

    def clean_up(self):
        """Release what the user made, which must all still be there once hpcparallel has closed."""
        devices.close_ascend()
        for context in set(self.acl.contexts) - set(self.acl.default_contexts):
            self.destroy_context(context)
        for index in list(self.acl.devices.elements()):
            self.reset_device(index)


@pytest.fixture
def user():
    with fake_acl.installed() as acl:
        assert acl.init() == 0
        yield (user := User(acl))
        user.clean_up()


def use(device, stream=None):
    """Make every kind of call on a device."""
    with DeviceTensor.from_host(ARRAY, device, stream=stream) as tensor:
        blocks.assign(tensor[:, :2], tensor[:, 6:])
        expected = np.hstack([ARRAY[:, 6:], ARRAY[:, 2:]])
        assert np.array_equal(blocks.copy_to(tensor, device).to_host(), expected)
        assert np.array_equal(tensor[::-1, 1:4].to_host(), expected[::-1, 1:4])
        assert tensor.context
    with Stream(device) as own:
        assert own.handle
    pool_of(device).empty_cache()


def in_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result(60)


def test_a_context_and_a_stream_that_were_made_first(user):
    user.set_device(0)
    context, stream = user.create_context(0), user.create_stream()
    use("ascend:0", stream)
    tensor = DeviceTensor.from_host(ARRAY, "ascend:0", stream=stream)
    assert (user.context, tensor.context, tensor.stream.handle) == (context, context, stream)
    user.fill(tensor, 7)
    devices.close_ascend()
    assert (user.context, user.acl.streams, user.acl.devices[0]) == (context, {stream: context}, 1)


def test_a_user_who_only_set_the_device(user):
    user.set_device(0)
    context, stream = user.context, user.create_stream()
    for each in (stream, None):
        use("ascend:0", each)
        tensor = DeviceTensor.from_host(ARRAY, "ascend:0", stream=each)
        assert user.context == tensor.context == context
        user.fill(tensor, 7)
    devices.close_ascend()
    assert (user.context, user.acl.streams, user.acl.devices[0]) == (context, {stream: context}, 1)
    user.destroy_stream(stream)


@pytest.mark.parametrize("made", ["never", "before", "after"])
def test_kernels_run_on_a_tensors_own_stream(user, made):
    context = user.create_context(0) if made == "before" else None
    tensor = DeviceTensor.from_host(ARRAY, "ascend:0")
    context = user.create_context(0) if made == "after" else context
    user.fill(tensor, 7)
    assert user.context == tensor.context == (context or user.acl.default_contexts[0])
    assert tensor.stream.native == tensor.stream.handle
    user.acl.launch_fill(tensor.address, 48, 8, tensor.stream.handle)
    tensor.attach_descriptor(seen := [], lambda seen, at=tensor.address: seen.extend(user.acl.peek(at, 48)))
    tensor.release()
    assert seen == [8] * 48


def test_a_handle_stays_in_its_context_which_the_tensor_names(user):
    first = user.create_context(0)
    tensor = DeviceTensor.from_host(ARRAY, "ascend:0")
    handle, second = tensor.stream.handle, user.create_context(0)
    assert (tensor.stream.handle, tensor.context, user.context) == (handle, first, second)
    user.set_context(tensor.context)
    user.fill(tensor, 7)


def test_streams_of_several_contexts_on_two_devices(user):
    tensors = {}
    for index in (0, 0, 1, 1):
        context = user.create_context(index)
        tensors[context] = DeviceTensor.from_host(ARRAY, f"ascend:{index}", stream=user.create_stream())
    for byte, (context, tensor) in enumerate(tensors.items()):
        user.set_context(context)
        user.acl.launch_fill(tensor.address, 48, byte, tensor.stream.handle)
        for other_context, other in tensors.items():
            blocks.assign(other, tensor) if other is not tensor else None
            assert set(other.to_host().ravel()) == {byte}
            assert other.context == other_context
        assert (user.context, user.get_device()) == (context, int(tensor.device[-1]))


@pytest.mark.parametrize("is_known", [True, False])
def test_a_borrowed_stream_whose_context_is_not_current(user, is_known):
    context, stream = user.create_context(0), user.create_stream()
    if is_known:
        use("ascend:0", stream)
    other = user.create_context(0)
    tensor = DeviceTensor.from_host(ARRAY, "ascend:0", stream=stream)
    if not is_known:
        with pytest.raises(hp.DeviceError, match="while its context on ascend:0 is current"):
            _ = tensor.context
    assert user.context == other
    user.set_context(context)
    user.acl.launch_fill(tensor.address, 48, 7, stream)
    assert is_known or tensor.context == context
    user.set_context(other)
    assert (set(tensor.to_host().ravel()), tensor.context, user.context) == ({7}, context, other)


def test_a_handle_that_is_no_stream(user):
    with pytest.raises(hp.DeviceError, match="pyACL has no stream 0x5"):
        DeviceTensor.empty(1, "u1", "ascend:0", stream=5)


def test_another_thread_uses_and_collects_tensors(user):
    context, stream = user.create_context(0), user.create_stream()
    held = [DeviceTensor.from_host(ARRAY, f"ascend:{index}") for index in (0, 1)]
    held += [DeviceTensor.from_host(ARRAY, "ascend:0", stream=each) for each in (stream, Stream("ascend:0"))]
    assert held[-1].context == context
    in_a_thread(lambda: (use("ascend:0", stream), use("ascend:1")))

    def collect():
        own = user.create_context(1)
        held.clear()
        gc.collect()
        pool_of("ascend:0").empty_cache()
        return own == user.context

    assert in_a_thread(collect)
    assert (pool_of("ascend:0").in_use, user.context) == (0, context)


def test_a_thread_without_a_context_can_launch_kernels_after_a_call(user):
    tensor = DeviceTensor.from_host(ARRAY, "ascend:1")
    in_a_thread(lambda: (tensor.to_host(), user.fill(tensor, 7)))


@pytest.mark.parametrize("index", [0, 1])
def test_the_context_is_put_back_whichever_call_fails(monkeypatch, index):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # a destructor can only print its failure
    number, count = 0, 1
    while number < count:
        with fake_acl.installed() as acl:
            acl.init()
            user = User(acl)
            context, stream = user.create_context(index), user.create_stream()
            if number == 0:
                acl.calls.clear()
                use("ascend:0", stream if index == 0 else None)
                calls, count = list(acl.calls), len(acl.calls)
            elif calls[number] != "set_context":
                acl.fail(after=number)
                try:
                    use("ascend:0", stream if index == 0 else None)
                except hp.DeviceError:
                    acl.stop_failing()
            assert user.context == context, number
            gc.collect(0)
            user.clean_up()
        number += 1


@pytest.mark.parametrize("is_borrowed", [True, False])
def test_tensors_outlast_the_users_context(user, is_borrowed):
    user.set_device(0)
    context = user.create_context(0)
    tensor = DeviceTensor.from_host(ARRAY, "ascend:0", stream=user.create_stream() if is_borrowed else None)
    user.fill(tensor, 7)
    user.destroy_context(context)
    user.reset_device(0)
    assert set(tensor.to_host().ravel()) == {7}
    if not is_borrowed:
        user.fill(tensor, 8)


def test_a_new_context_at_the_address_of_a_destroyed_one(user):
    tensor, contexts = DeviceTensor.from_host(ARRAY, "ascend:0"), set()
    for byte in range(3):
        contexts.add(user.create_context(0))
        user.fill(tensor, byte)
        user.destroy_context(user.context)
    assert contexts == {user.create_context(0)}
    stream = user.create_stream()
    devices.close_ascend()
    assert list(user.acl.streams) == [stream]


def test_a_borrowed_stream_that_is_destroyed_before_its_tensor(user):
    user.set_device(0)
    tensor = DeviceTensor.from_host(ARRAY, "ascend:0", stream=(stream := user.create_stream()))
    user.destroy_stream(stream)
    assert np.array_equal(tensor.to_host(), ARRAY)


@pytest.mark.parametrize("is_set_again", [False, True])
@pytest.mark.parametrize("ending", ["reset_device", "reset_device_force"])
def test_a_device_that_is_reset_under_its_tensors(ending, is_set_again):
    with fake_acl.installed(is_reset=True) as acl:
        acl.init()
        user, tensor = User(acl), DeviceTensor.from_host(ARRAY, "ascend:0")
        getattr(user, ending)(0)
        if is_set_again:
            user.set_device(0)
        for call in (
            tensor.to_host,
            tensor[:, :1].to_host,
            lambda: DeviceTensor.empty(999, "u1", "ascend:0"),
        ):
            with pytest.raises(hp.DeviceError, match="Other code has reset the device"):
                call()
        acl.calls.clear()
        devices.close_ascend()
        assert not {"free", "free_host", "destroy_stream", "reset_device"} & set(acl.calls)
        assert acl.devices[0] == is_set_again
        user.clean_up()


@pytest.mark.parametrize("starts", [True, False])
def test_a_user_who_ends_pyacl_before_the_exit(starts):
    with fake_acl.installed(is_reset=True) as acl:
        assert not starts or acl.init() == 0
        tensor = DeviceTensor.from_host(ARRAY, "ascend:0")
        assert acl.finalize() == 0
    assert tensor.released


def test_the_fake_keeps_the_runtimes_rules_for_contexts(user):
    acl = user.acl
    assert acl.get_context()[1] == fake_acl.NO_CONTEXT
    context, stream, address = user.create_context(0), user.create_stream(), user.malloc(128, 0)
    user.set_device(0)
    user.set_device(0)
    default = user.context
    assert default != context
    assert acl.memcpy_async(address, 8, address + 64, 8, 3, stream) == fake_acl.WRONG_CONTEXT
    user.synchronize_stream(stream)
    user.destroy_context(context)
    assert acl.set_context(context) == fake_acl.INVALID_VALUE
    assert acl.synchronize_stream(stream) == fake_acl.INVALID_HANDLE
    user.reset_device(0)
    assert user.context == default
    user.free(address)
    user.reset_device(0)
    assert user.context is None
