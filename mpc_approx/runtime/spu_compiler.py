"""The script that `Compilation` runs: HLO on standard input, and SPU's program text on standard output.

It loads SPU's binary alone, which takes a tenth of the time of importing the package.
"""

import importlib.util
import sys


def main(binary: str, visibility: str, invert_before_broadcast: str) -> None:
    specification = importlib.util.spec_from_file_location("libspu", binary)
    assert specification is not None
    libspu = importlib.util.module_from_spec(specification)
    kinds = {"p": libspu.Visibility.VIS_PUBLIC, "s": libspu.Visibility.VIS_SECRET}
    source = libspu.CompilationSource(libspu.SourceIRType.XLA, sys.stdin.buffer.read(), [kinds[c] for c in visibility])
    options = libspu.CompilerOptions(enable_optimize_denominator_with_broadcast=invert_before_broadcast == "True")
    try:
        sys.stdout.buffer.write(libspu.compile(source, options))
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
