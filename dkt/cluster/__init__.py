"""Where work runs: connecting, the stage runner, memory plans and progress."""
