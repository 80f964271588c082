"""`python -m msi_fill` is the msi-fill command."""

from msi_fill.cli import main

main()
