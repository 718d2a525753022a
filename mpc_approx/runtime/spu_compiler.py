"""The script that `SpuProgram` runs: HLO on standard input, and SPU's program text on standard output.

It loads SPU's binary alone, which takes a tenth of the time of importing the package.
"""

import importlib.util
import sys


def main(binary: str, visibility: str, *switches: str) -> None:
    """`visibility` has "p" or "s" for each input. `switches` name the compiler's options to turn on."""
    specification = importlib.util.spec_from_file_location("libspu", binary)
    assert specification is not None
    libspu = importlib.util.module_from_spec(specification)
    kinds = {"p": libspu.Visibility.VIS_PUBLIC, "s": libspu.Visibility.VIS_SECRET}
    source = libspu.CompilationSource(libspu.SourceIRType.XLA, sys.stdin.buffer.read(), [kinds[c] for c in visibility])
    try:
        sys.stdout.buffer.write(libspu.compile(source, libspu.CompilerOptions(**dict.fromkeys(switches, True))))
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
