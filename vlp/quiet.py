"""Keeps transformers' notes on a model's files off the terminal. We check what matters in them ourselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import LogRecord, getLogger


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    getLogger("DeepSpeed").addFilter(_is_not_about_the_accelerator)
    try:
        yield
    finally:
        getLogger("DeepSpeed").removeFilter(_is_not_about_the_accelerator)
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _is_not_about_the_accelerator(record: LogRecord) -> bool:
    """transformers imports DeepSpeed without using it, and on a CPU DeepSpeed then warns that it found no GPU."""
    return record.funcName != "get_accelerator"
