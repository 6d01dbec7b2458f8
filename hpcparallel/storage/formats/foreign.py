"""Formats that hpcparallel can't write or can't read, so that its messages can name them."""

import contextlib

from ...errors import CorruptionError

_SUFFIXES = """
.arrow .bin .bz2 .ckpt .csv .dcm .feather .fit .fits .gguf .grb .grb2 .grib .grib2 .gz .h4 .hdf4 .jpeg .jpg
.json .mat .mrc .nii .npz .nrrd .onnx .parquet .pickle .pkl .png .pt .pth .raw .tar .tif .tiff .tsv .txt
.vti .vtk .vtr .vts .vtu .xdmf .xlsx .xmf .xz .zip .zst
"""
FOREIGN_SUFFIXES = _SUFFIXES.split()

_DISTRIBUTE = "and pass the array to hp.distribute."
_SIGNATURES: dict[tuple[bytes, ...], tuple[str, str]] = {
    (b"PK\x03\x04", b"PK\x05\x06"): (
        "a zip archive, as .npz files are",
        "Unzip an .npz file, and load the .npy files in it. Unzip a Zarr store too.",
    ),
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): (
        "a TIFF file",
        f"Open it with zarr.open(tifffile.imread(path, aszarr=True)), {_DISTRIBUTE}",
    ),
    (b"\x0e\x03\x13\x01",): ("an HDF4 file", "Convert it to HDF5 with h4toh5."),
    (b"GRIB",): ("a GRIB file", "Convert it to netCDF with grib_to_netcdf or cdo."),
    (b"SIMPLE  =",): ("a FITS file", f"Open it with astropy.io.fits, {_DISTRIBUTE}"),
    (b"\x1f\x8b",): ("compressed with gzip", "Unpack it with gunzip."),
    (b"\x93NUMPY",): ("a .npy file", "Give it a name that ends in .npy."),
    (b"MATLAB 5.0",): (
        "a MATLAB file older than version 7.3",
        f"Read it with scipy.io.loadmat, {_DISTRIBUTE}",
    ),
    (b"<!DOCTYPE", b"<!doctype", b"<html"): ("a web page", "Its download may have failed. Fetch it again."),
    (b"version https://git-lfs",): ("a Git LFS pointer", "Fetch the file with git lfs pull."),
}


def first_bytes(path: str) -> bytes:
    """Return enough of a file's start to tell its format, or nothing if it can't be read."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(32)
    return b""


def unknown_format(path: str) -> CorruptionError:
    """Return the error for a file that has no signature that we read."""
    start = first_bytes(path)
    for signatures, (kind, remedy) in _SIGNATURES.items():
        if start.startswith(signatures):
            return CorruptionError(f"{path} is {kind}, and not an HDF5 file.\n{remedy}")
    problem = "is not an HDF5 file, or its start is damaged" if start else "is empty, and so not an HDF5 file"
    return CorruptionError(
        f"{path} {problem}.\n"
        "hpcparallel reads HDF5, netCDF, Zarr, PyTorch's checkpoints, and files named *.npy or *.safetensors."
    )
