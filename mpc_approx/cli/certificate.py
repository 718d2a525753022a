"""Make a party's private key and certificate, for TLS between hosts.

Run it on that party's own host. Hand ROLE.crt to the others, and keep ROLE.key.
"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("role", choices=("owner", "client", "helper"))
    parser.add_argument("--folder", default=".", help="where to write the two files (default: here)")


def run(options: argparse.Namespace) -> None:
    from mpc_approx.runtime import certificates

    certificate, key = certificates.create(options.role, options.folder)
    print(f"Wrote {certificate}, valid for a year, to list in the cluster file, and {key}, to keep secret.")
