"""Show what moving a tensor between two layouts costs. Needs no MPI.

  hpcparallel plan 1024x1024x1024 complex64 x=32,y=32:x,y x=32,y=32:x,-,y

A layout is MESH[@RANKS][:ENTRIES][:partial=AXES], with one entry for each dimension:

  x=4                        replicated on 4 ranks
  x=2,y=4:x,-,y              dimension 0 cut over x, 1 whole, 2 cut over y
  x=2,y=4:x+y                one dimension cut over both axes
  x=4@0,2,6-7:x              on ranks 0, 2, 6 and 7
  x=2:x/sizes=7+3            also x/weights=3+1 and x/align=64
  x=4:x/cyclic=64            blocks of 64, dealt in turn
  x=4:x/segments=32+8+8      each segment cut on its own
  x=2,y=4:x:partial=y        a sum over y is pending
  boxes/0=:4/1=4:,:2/2=4:,2: one box of slices for each rank
"""

import argparse
import dataclasses
import json

from ...dtypes import movable
from ...layout import plan
from ...layout.layout import to_json
from ...layout.text import parse_layout, parse_shape
from ..arguments import byte_count


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", help="such as 1024x512")
    parser.add_argument("dtype", help="such as float32 or bfloat16")
    parser.add_argument("src", help="the layout that the tensor has")
    parser.add_argument("dst", help="the layout that it should get")
    parser.add_argument("--new-shape", metavar="SHAPE", help="also reshape, as in --new-shape=-1x64")
    parser.add_argument("--max-buffer", metavar="SIZE", help="each rank's buffer (default: 32MiB)")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.add_argument("--plot", metavar="FILE", help="draw both layouts and the traffic (.png, .svg, .pdf)")


def run(arguments: argparse.Namespace) -> None:
    dtype = movable(arguments.dtype.strip())
    max_buffer = byte_count(arguments.max_buffer, "--max-buffer")
    planned = plan(
        parse_shape(arguments.shape),
        parse_layout(arguments.src),
        parse_layout(arguments.dst),
        new_shape=None if arguments.new_shape is None else parse_shape(arguments.new_shape),
    )
    if arguments.json:
        inputs = {"shape": planned.shape, "new_shape": planned.new_shape, "dtype": str(dtype)}
        layouts = {"src": to_json(planned.src), "dst": to_json(planned.dst)}
        text = json.dumps(inputs | layouts | dataclasses.asdict(planned.costs(dtype, max_buffer=max_buffer)))
    else:
        text = planned.explain(dtype, max_buffer=max_buffer)
    if arguments.plot is not None:
        from ...report.plan_picture import draw_plan

        draw_plan(planned, dtype, arguments.plot)
    print(text)
