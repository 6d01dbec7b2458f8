"""Run an ONNX model on tensors in files, split over ranks.

  hpcparallel infer -n 8 model.onnx in.h5:x out.h5:y

Name a tensor for each of the model's inputs, and then one for each output. A spatially local model
is streamed in bands, so its input may be larger than all memory. One that takes statistics over the
whole image is streamed in several passes. With any other, an input that won't fit is refused.
"""

import argparse

from ...comm import Group, world
from ...errors import ArgumentError
from ..arguments import byte_count, tensor_in_file

USES_RANKS = True


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="an ONNX file")
    add("tensors", nargs="+", metavar="FILE:NAME", help="the inputs, and then the outputs")
    modes = ["N", "H", "W", "CIN", "COUT", "auto", "none"]
    add("--mode", choices=modes, default="auto", help="what is cut (default: auto)")
    add("--rates", type=numbers, metavar="R,R,...", help="each rank's share, such as 1,3")
    add("--device", default="cpu", metavar="D[,D,...]", help="for all ranks, or for each (default: cpu)")
    add("--tile", type=int, metavar="N", help="the most output indices along the cut to compute at once")
    add("--max-chain", type=int, metavar="N", help="the most convolutions between two exchanges")
    add("--memory", metavar="SIZE", help="what a rank may use, such as 2GiB (default: most of its share)")
    add("--threads", type=int, metavar="N", help="for each rank (default: its share of the node's cores)")
    add(
        "--adapt", action="store_true", help="convert inputs to the model's dtype, and add leading dimensions"
    )
    add("--scratch", metavar="FOLDER", help="for tensors between passes (default: the first output's folder)")
    add(
        "--recompute",
        action="store_true",
        help="compute tensors again in each pass, in place of spilling them",
    )
    add("--explain", action="store_true", help="print the plan, and run nothing")


def numbers(text: str) -> list[float]:
    return [int(number) if number.isdecimal() else float(number) for number in text.split(",")]


def run(arguments: argparse.Namespace) -> None:
    from ...split import SplitModel
    from ...split.streaming import FileInference

    group = world()
    model = SplitModel(
        arguments.model,
        mode=None if arguments.mode == "none" else arguments.mode,
        rates=arguments.rates,
        tile=arguments.tile,
        device=_own_device(arguments.device.split(","), group),
        max_chain=arguments.max_chain,
        memory=byte_count(arguments.memory, "--memory"),
        threads=arguments.threads,
    )
    places, inputs = list(map(tensor_in_file, arguments.tensors)), len(model.input_names)
    stream = FileInference(
        model,
        places[:inputs],
        places[inputs:],
        adapt=arguments.adapt,
        scratch=arguments.scratch,
        recompute=arguments.recompute,
    )
    if not arguments.explain:
        stream.run()
    if group.rank == 0:
        print(stream.explain() if arguments.explain else f"wrote {', '.join(arguments.tensors[inputs:])}")


def _own_device(devices: list[str], group: Group) -> str:
    if len(devices) not in (1, group.size):
        raise ArgumentError(
            f"--device names {len(devices)} devices, but the job has {group.size} ranks.\n"
            "Name one for all ranks, or one for each."
        )
    return devices[group.rank % len(devices)]
