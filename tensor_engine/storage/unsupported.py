"""Recognising kinds of files that the engine cannot read, and telling the user how to get at their matrix."""

import re
from collections.abc import Sequence

from tensor_engine.errors import FormatError

_AS_ARRAY = "and give the matrix to te.asarray"
_IN_R = "In R, load it with {}, and write the matrix with Matrix::writeMM"
_AS_CSV = 'Save the sheet as CSV. Read that with format="dense" if it is a table of cells'
_UNPACK = "It is read only as a file of its own: unpack it if it is compressed or in an archive, and leave format= out"
#: This maps a pattern for a file's first bytes to the kind of file and the advice.
_KINDS = {
    rb"MATLAB 5\.0 MAT-file": (
        "a MATLAB file of version 5 to 7",
        f"Load it with scipy.io.loadmat {_AS_ARRAY}, or save it in MATLAB with -v7.3, which te.read streams",
    ),
    rb"(?s)[\x00-\x34]\x00\x00\x00.{8}[\x00\x01]\x00\x00\x00[\x02-\x40]\x00\x00\x00[A-Za-z]": (
        "a MATLAB file of version 4",
        f"Load it with scipy.io.loadmat {_AS_ARRAY}",
    ),
    rb"Octave-1-[LB]": ("a binary Octave file", f"Save it with -v7, load that with scipy.io.loadmat {_AS_ARRAY}"),
    rb"RD[ABX][23]\n": ("an R workspace (.RData)", _IN_R.format("load")),
    rb"X\n\x00\x00\x00[\x02\x03]|B\n[\x02\x03]\x00\x00\x00|A\n[23]\n(\d{6}\n){2}": (
        "an R object (.rds)",
        _IN_R.format("readRDS"),
    ),
    rb"\xd0\xcf\x11\xe0": ("an Excel or other Office file", _AS_CSV),
    rb"\x80[\x02-\x05]": ("a Python pickle", f"If you trust it, load it with pickle, joblib or pandas {_AS_ARRAY}"),
    rb"(ARROW1|FEA1)\x00": ("an Arrow (Feather) file", "Write it as Parquet, or give its table to te.from_table"),
    rb"SQLite format 3\x00|(?s:.{8})DUCK[\x00-\xff]\x00": ("a database", "Export the table as Parquet or CSV"),
    rb"CDF[\x01\x02\x05]": ("a classic netCDF file", "Open a variable with te.open_dense, and give that to te.asarray"),
    rb"[^\n]{0,80}\r?\n[ \d]{56,80}\r?\n[RCPIQrcpiq][SUHZRsuhzr][AEae] {11}": (
        "a Harwell-Boeing or Rutherford-Boeing file",
        f"Get the matrix as Matrix Market, or load it with scipy.io.hb_read {_AS_ARRAY}",
    ),
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|\x1f\x9d": ("packed with 7-Zip, RAR, LZ4 or compress", "Unpack it"),
    rb"PK\x03\x04": ("a zip file", _UNPACK),
    rb"\x89HDF|MATLAB 7\.3 MAT-file": ("an HDF5 file", _UNPACK),
    rb"PAR1\x15": ("a Parquet file", _UNPACK),
    rb"\x93NUMPY": ("a .npy file", _UNPACK),
}
#: This maps a pattern for the name of a zip file's member to the kind of file and the advice.
_ZIPPED_KINDS = {
    r"xl/workbook\.\w+": ("an Excel workbook", _AS_CSV),
    r"META-INF/manifest\.xml": ("an OpenDocument file", _AS_CSV),
    r"[^/]+/data\.pkl": ("a PyTorch file", f"Load it with torch.load, convert it to NumPy or scipy {_AS_ARRAY}"),
}


def refuse(label: str, head: bytes) -> None:
    """Raise FormatError if a file's first bytes, `head`, show a known format that cannot be read as text.

    `label` names the file in the message.
    """
    for pattern, (kind, advice) in _KINDS.items():
        if re.match(pattern, head):
            raise FormatError(f"{label} is {kind}. {advice}.")


def refuse_zip(label: str, names: Sequence[str]) -> None:
    """Raise if the `names` of its members show a zip file to be a spreadsheet or a PyTorch file."""
    for pattern, (kind, advice) in _ZIPPED_KINDS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise FormatError(f"{label} is {kind}. {advice}.")
