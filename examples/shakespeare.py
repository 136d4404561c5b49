"""Character-level Shakespeare, with nanoGPT's model and its split: the last tenth of the file is held out.

python examples/shakespeare.py tinyshakespeare.txt --out runs/shakespeare [other options of hotloop train]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "--tokenizer chars --layers 6 --heads 6 --width 384 --context 256 --dropout 0.2"
RUN = "--batch-tokens 16384 --steps 1200 --val-every 100 --out runs/shakespeare"

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("text", type=Path)
arguments, others = parser.parse_known_args()

text = arguments.text.read_text(encoding="utf-8")
cut = len(text) * 9 // 10
with tempfile.TemporaryDirectory() as folder:  # hotloop knows the two parts by their names
    Path(folder, "train.txt").write_text(text[:cut], encoding="utf-8")
    Path(folder, "val.txt").write_text(text[cut:], encoding="utf-8")
    options = [*MODEL.split(), *RUN.split(), *others]  # of an option that is given twice, the later counts
    sys.exit(subprocess.call([sys.executable, "-m", "hotloop", "train", folder, *options]))
