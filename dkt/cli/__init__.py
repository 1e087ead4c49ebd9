"""The `dkt` command: parse options, call the API, print."""


def main() -> None:
    """Run the command line."""
    from dkt.cli.app import run

    run()
