"""Draws the pictures of docs/layouts.md: python docs/images/draw_layouts.py"""

from pathlib import Path

from hpcparallel.cli import main
from hpcparallel.layout.text import parse_layout
from hpcparallel.report.pictures import new_figure, save_figure
from hpcparallel.report.plan_picture import draw_layout

KINDS = {
    "Plain cuts": "x=2,y=3:x,y",
    "Two axes on one dimension": "x=2,y=3:y+x",
    "Replicas": "x=2,y=3:-,y",
    "Blocks with sizes": "x=3:x/sizes=14+4+6",
    "Blocks with alignment": "x=3:-,x/align=5",
    "Cyclic": "x=2,y=2:x/cyclic=4,y/cyclic=6",
    "Segments": "x=2:x/segments=16+4+4",
    "A pending sum": "x=2,y=3:x:partial=y",
    "Boxes": "boxes/0=:8/1=8:,:6/2=8:,6:",
}

if __name__ == "__main__":
    here = Path(__file__).parent
    figure = new_figure(8.4, 8)
    for axes, (kind, text) in zip(figure.subplots(3, 3).flat, KINDS.items(), strict=True):
        draw_layout(axes, parse_layout(text), (24, 24), f"{kind}\n{text}")
        axes.set(xlabel="", ylabel="")
    save_figure(figure, here / "layouts.png")
    main(["plan", "600x400", "float32", "x=2,y=2:x,y", "x=6:x", "--plot", str(here / "plan.png")])
