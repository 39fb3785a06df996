"""`reconvene export`, which writes a module's weights from a checkpoint to one file."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from reconvene._compat.torch import releases
from reconvene.cli.grammar import Parser
from reconvene.errors import UsageError
from reconvene.text import count, printable

SAFETENSORS = ".safetensors"
TORCH = (".pt", ".pth", ".bin")


def main(argv: Sequence[str]) -> int:
    """Writes the file. Raises UsageError if there is nothing to export, or nowhere to write it."""
    parser = Parser(prog="reconvene export", description="Write a module's weights, under its own keys.")
    parser.add_argument("checkpoint", help="a checkpoint, or a directory for its latest one: a path or a URL")
    parser.add_argument("output", help=f"a file that ends in {SAFETENSORS}, or in {', '.join(TORCH)}")
    parser.add_argument("--name", help="the module's name in the State, if that has several")
    options = parser.parse_args(argv)
    if "://" in options.output:
        raise UsageError("the output must be a file on this machine, and not a URL")
    output = Path(options.output).expanduser()
    suffix = output.suffix.lower()
    if suffix not in (SAFETENSORS, *TORCH):
        raise UsageError(f"{output} must end in {SAFETENSORS}, or for a torch file in {', '.join(TORCH)}")
    if not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no directory {output.parent}")
    if not importlib.util.find_spec("torch"):
        raise UsageError("export needs torch to be installed where reconvene is")
    releases.require_supported(UsageError)
    from reconvene.recovery.checkpoint.export import export  # No other command loads torch.

    done = export(options.checkpoint, output, name=options.name, as_safetensors=suffix == SAFETENSORS)
    text = f"reconvene: wrote {count(done.tensors, 'tensor')} of {done.name} from {done.source} to {output}"
    print(printable(text), file=sys.stderr)
    return 0
