"""Smooth a 3-D volume and take its radial spectrum, with a checkpoint after each stage.

It writes DIR/result.h5 and DIR/result.png. Run again, on any number of ranks, it resumes.
"""

import argparse
from pathlib import Path

from ..arguments import tensor_in_file

USES_RANKS = True


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input", type=tensor_in_file, metavar="FILE:NAME", help="an HDF5 or .npy volume (default: built in)"
    )
    parser.add_argument("--workdir", default="hpcparallel-demo", metavar="DIR", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    from ... import demo

    demo.main(Path(arguments.workdir).expanduser(), arguments.input)
