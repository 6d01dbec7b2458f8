"""Seeded random graphs over every attribute of the operators that a split must keep cut."""

import math

import numpy as np
from networks import Net, noise, one_process

_LARGEST = 30_000

LOCAL = ("convolve", "convolve", "transpose", "pool", "pad", "resize", "elementwise", "join", "tile", "crop")
NORMALIZED = ("convolve", "transpose", "pool", "elementwise", "join", "normalize", "normalize", "normalize")


class RandomNet(Net):
    """Each layer is tried in ONNX Runtime, which tells its shape, and dropped if that refuses it."""

    def __init__(self, seed, layers=5, kinds=LOCAL):
        super().__init__(seed)
        self.opset = self.pick(9, 10, 11, 13, 17, 18, 19, 19, 22)
        self.dims = self.pick(1, 2, 2, 2, 3)
        longest = {1: 60, 2: 24, 3: 11}[self.dims]
        shape = (self.pick(1, 1, 2, 5), self.pick(1, 3, 4, 6, 16), *self.each(2, longest))
        self.x = noise(*shape, seed=seed)
        last = self.input(shape if self.pick(0, 1) else ["n", shape[1], *"dhw"[: self.dims]])
        self.shapes = {last: shape}
        while len(self.shapes) <= layers:
            counts = len(self.nodes), len(self.weights)
            name = getattr(self, self.pick(*kinds))(last, self.shapes[last])
            if shape := self._shape_of(name):
                last, self.shapes[name] = name, shape
            else:
                del self.nodes[counts[0] :], self.weights[counts[1] :]
        self.onnx = self.model(*dict.fromkeys([last, self.pick(last, last, *list(self.shapes)[1:])]))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def each(self, least, most):
        return self.rng.integers(least, most + 1, self.dims).tolist()

    def _shape_of(self, name):
        try:
            (y,) = one_process(self.model(name), self.x)
            (plain,) = one_process(self.model(name), self.x, optimised=False)
        except Exception as error:
            if "ONNXRuntimeError" not in str(error):
                raise
            return None
        # ONNX Runtime's kernels disagree on an average over a window that is larger than the padded input.
        if y.shape != plain.shape or not np.allclose(y, plain, atol=1e-3):
            return None
        return y.shape if 0 < y.size <= max(_LARGEST, self.x.size) and np.abs(y).max() < 1e6 else None

    def _window(self, widest_pads):
        options = {"strides": self.each(1, self.pick(1, 2, 4)), "dilations": self.each(1, self.pick(1, 1, 3))}
        if self.pick(0, 0, 1):
            return options | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        return options | {"pads": [int(self.rng.integers(most + 1)) for most in widest_pads * 2]}

    def _channels(self, channels):
        group = self.pick(1, 1, channels, *[n for n in (2, 3) if channels % n == 0])
        return group, group * self.pick(1, 2, 3) if group > 1 else self.pick(1, 2, 5, 6, 16)

    def convolve(self, x, shape):
        (group, filters), kernel = self._channels(shape[1]), self.each(1, 4)
        options = self._window([size + 1 for size in kernel])
        return self.conv(x, shape[1], filters, kernel, bias=self.pick(0, 1), group=group, **options)

    def transpose(self, x, shape):
        (group, filters), kernel = self._channels(shape[1]), self.each(1, 4)
        options = self._window(kernel)
        options["output_padding"] = [int(self.rng.integers(stride)) for stride in options["strides"]]
        if self.pick(0, 0, 0, 1):
            options["output_shape"] = [
                n * s + self.pick(-1, 0, 1) for n, s in zip(shape[2:], options["strides"], strict=True)
            ]
        return self.conv(
            x, shape[1], filters, kernel, bias=self.pick(0, 1), transposed=True, group=group, **options
        )

    def pool(self, x, shape):
        op, kernel = self.pick("MaxPool", "AveragePool"), self.each(1, 4)
        options = self._window([size - 1 for size in kernel]) | {"kernel_shape": kernel}
        if self.opset < (10 if op == "MaxPool" else 19):
            del options["dilations"]
        if self.opset >= 10:
            options["ceil_mode"] = self.pick(0, 1)
        if op == "AveragePool":
            options["count_include_pad"] = self.pick(0, 1)
        # ONNX Runtime ends the process on a pool without output rows, which takes a window this long.
        pads = options.get("pads", [0] * 2 * self.dims)
        is_empty = shape[2] + pads[0] + pads[self.dims] + options["strides"][0] <= kernel[0]
        if is_empty and "SAME" not in options.get("auto_pad", ""):
            return self.pool(x, shape)
        return self.op(op, x, **options)

    def pad(self, x, shape):
        mode = self.pick("constant", "reflect", "edge", "wrap" if self.opset >= 19 else "constant")
        pads = [n for _ in "ab" for n in (0, self.pick(0, 0, 0, 1), *self.each(self.pick(0, 0, -2), 4))]
        if self.opset < 11:
            return self.op("Pad", x, mode=mode, pads=pads, value=0.5)
        return self.op("Pad", x, self.constant(pads), self.constant(0.5, np.float32), mode=mode)

    def resize(self, x, shape):
        mode = self.pick("nearest", "linear", "cubic" if self.opset > 10 else "linear")
        scales = [1, 1, *(self.pick(1, 2, 2, 4, 3, 1.5, 1.03, 0.5, 0.37, 0.8) for _ in shape[2:])]
        if self.opset < 11:
            op = "Upsample" if self.opset < 10 else "Resize"
            return self.op(op, x, self.constant(scales, np.float32), mode=mode)
        systems = ["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners", "tf_crop_and_resize"]
        options = {
            "coordinate_transformation_mode": self.pick(
                *systems, *["half_pixel_symmetric"] * (self.opset > 18)
            ),
            "nearest_mode": self.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
            "cubic_coeff_a": self.pick(-0.75, -0.5),
            "exclude_outside": self.pick(0, 1) * (mode == "cubic"),
            "extrapolation_value": 0.25,
        }
        roi = [0, 0, *self.rng.uniform(-0.2, 0.5, self.dims), 1, 1, *self.rng.uniform(0.4, 1.2, self.dims)]
        sizes = [max(1, math.floor(n * scale)) for n, scale in zip(shape, scales, strict=True)]
        if self.opset >= 18:
            options["antialias"] = self.pick(0, 1) * (mode != "nearest")
            if self.pick(0, 1):
                scales, sizes, roi = scales[2:], sizes[2:], roi[2 : len(shape)] + roi[len(shape) + 2 :]
                options["axes"] = list(range(2, len(shape)))
                options["keep_aspect_ratio_policy"] = self.pick("stretch", "not_larger", "not_smaller")
        unused = self.constant([], np.float32) if self.opset < 13 else ""
        target = self.pick([self.constant(scales, np.float32)], [unused, self.constant(sizes)])
        return self.op("Resize", x, self.constant(roi, np.float32), *target, mode=mode, **options)

    def elementwise(self, x, shape):
        kind = self.pick("Relu", "Tanh", "LeakyRelu", "Add", "Mul", "PRelu", "BatchNormalization")
        if kind == "BatchNormalization":
            return self.batch_norm(x, shape[1])
        if kind in ("Add", "Mul", "PRelu"):
            return self.op(kind, x, self.random(*[self.pick(1, n) for n in shape[self.pick(0, 1, 2) :]]))
        return self.op(kind, x)

    def tile(self, x, shape):
        return self.op("Tile", x, self.constant([self.pick(1, 1, 2, 3) for _ in shape]))

    def crop(self, x, shape):
        ends = [self.pick(0, 1, 3, -1, -4, 99, -99, 2**31 - 1, 2**63 - 1) for _ in range(2 * self.dims)]
        steps, axes = [self.pick(1, 1, 2, -1, -3) for _ in shape[2:]], list(range(2, len(shape)))
        if self.opset < 10:
            return self.op("Slice", x, starts=ends[::2], ends=ends[1::2], axes=axes)
        return self.op("Slice", x, *map(self.constant, (ends[::2], ends[1::2], axes, steps)))

    def normalize(self, x, shape):
        """An operator that takes statistics over the whole image, and their use."""
        kind, channels = self.pick("instance", "group", "layer", "excite", "reduce"), shape[1]
        if math.prod(shape[2:]) < 8:  # the variance of a few numbers may be tiny, and magnify any rounding
            kind = "reduce"
        if kind == "instance":
            return self.instance_norm(x, channels)
        if kind == "group":
            return self.exported_group_norm(x, self.pick(*(n for n in (1, 2, 3, 4) if channels % n == 0)))
        if kind == "layer" and self.opset >= 17:
            axis = self.pick(1, 2)
            return self.op("LayerNormalization", x, self.random(*shape[axis:]), axis=axis)
        if kind == "excite":
            return self.excite(x, channels, self.dims)
        axes = [axis for axis in range(len(shape)) if self.pick(0, 1, 1)] or [2]
        return self.op("Sub", x, self.reduce(self.pick("Mean", "Max", "Min"), x, axes))

    def join(self, x, shape):
        """A residual or skip connection, from as far back as the shape allows."""
        earlier = next(name for name, other in self.shapes.items() if other[2:] == shape[2:])
        channels = self.shapes[earlier][1]
        branch = self.conv(x, shape[1], channels, [self.pick(1, 3, 5) for _ in shape[2:]])
        return self.pick(
            lambda: self.op("Add", branch, earlier), lambda: self.op("Concat", earlier, branch, x, axis=1)
        )()
