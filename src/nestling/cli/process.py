"""Setting up the process for a command that runs a model."""


def prepare_process() -> None:
    """Tune the allocator and denormals, and keep transformers' own progress bars and reports off the screen."""
    from transformers.utils.logging import disable_progress_bar, set_verbosity_error

    from nestling import ops

    ops.tune_process()
    disable_progress_bar()
    set_verbosity_error()
