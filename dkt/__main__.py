"""``python -m dkt`` is the `dkt` command."""

from dkt.cli import main

if __name__ == "__main__":
    main()
