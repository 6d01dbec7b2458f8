from ..dtypes import Array

def copy_runs(
    target: Array,
    target_offset: int,
    target_strides: tuple[int, ...] | None,
    source: Array,
    source_offset: int,
    source_strides: tuple[int, ...] | None,
    shape: tuple[int, ...],
    width: int,
    past_cache: bool,
    /,
) -> int: ...
