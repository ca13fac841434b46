"""Run notebooks on the CPU plugin and store their outputs, without this machine's paths.

The README's picture is that of the fine-tuning notebook, and is stored with it.

python notebooks/refresh.py notebooks/*.ipynb
"""

import base64
import os
import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

LOCAL_FOLDERS = re.compile(r"/[\w./-]*/(site-packages|ipykernel_\d+)/")
PICTURES = {"4_fine_tuning": Path(__file__).parents[1] / "docs/fine-tuning.png"}

os.environ |= {"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "cpu"}
for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()
    NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True).execute()
    notebook.metadata = metadata
    for cell in notebook.cells:
        if cell.cell_type == "code":  # stderr has only progress bars and warnings
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    path.write_text(LOCAL_FOLDERS.sub("", nbformat.writes(notebook)) + "\n")
    if path.stem in PICTURES:
        shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
        (picture,) = (data["image/png"] for data in shown if "image/png" in data)
        PICTURES[path.stem].write_bytes(base64.b64decode(picture))
