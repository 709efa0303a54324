"""Setting up the process for a command that runs a model."""


def prepare_process() -> None:
    """Tune the allocator and denormals, and keep transformers' own progress bars off the screen."""
    from transformers.utils.logging import disable_progress_bar

    from nestling import ops

    ops.tune_process()
    disable_progress_bar()
